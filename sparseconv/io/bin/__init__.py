"""The sweeps of KITTI and nuScenes."""
