import numpy as np
import pytest

from runtime import Detections
from runtime.results.fonts import typeset


def drawn(label):
    found = Detections(np.float32([[10, 40, 150, 90]]), np.float32([0.5]), np.array([0]), [label], (200, 100))
    return found.draw(np.zeros((100, 200, 3), np.uint8)).tobytes()


@pytest.mark.parametrize("letters", ["éü", "猫狗", "ねこ", "고양", "жя", "βγ"])
def test_letters_beyond_ascii_are_drawn_as_themselves(letters):
    assert typeset(letters, 14)[0] == letters
    assert len({drawn(letter) for letter in letters}) == 2  # empty boxes would all look the same


def test_a_letter_that_no_font_has_is_drawn_as_its_code():
    assert typeset("猫\U000f1234", 14)[0] == "猫<U+F1234>"
