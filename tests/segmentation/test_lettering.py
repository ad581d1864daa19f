import numpy as np
import pytest
from PIL import Image, ImageDraw

from sparseconv.segmentation.report import lettering


def drawn(text):
    image = Image.new("L", (300, 40))
    lettering.Lettering(text, 22).draw(ImageDraw.Draw(image), 5, 20, (255,))
    return np.asarray(image)


@pytest.mark.parametrize("names", [("é", "è"), ("дом", "лес"), ("建物", "地面"), ("بيت", "شجر")])
def test_names_of_one_length_look_different_whatever_fonts_there_are(names, caplog):
    pytest.importorskip("anyascii")
    first, second = map(drawn, names)
    assert first.any()
    assert (first != second).any() or "spells" in caplog.text


def test_without_fonts_a_name_is_spelt_in_latin_letters(monkeypatch, caplog, tmp_path):
    pytest.importorskip("anyascii")
    (tmp_path / "damaged.ttf").write_bytes(b"not a font")
    monkeypatch.setattr(lettering, "FONT_FOLDERS", (str(tmp_path),))
    assert (drawn("дом 2") == drawn("dom 2")).all()
    assert "install a font" in caplog.text
