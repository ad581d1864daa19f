"""Tables of points in text: xyz, pts, txt and csv."""
