"""What the reader of one file knows besides its text: how long OCR may go on, and what the warning must name."""

import time
from collections import defaultdict
from functools import cache
from itertools import groupby
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from PIL.Image import Image

OCR_MARK = "[Read by OCR]"
_SURE = 0.8
"""The recogniser is less sure than this of what is blurred, or in a script that it does not know."""
_COARSE_PIXELS = 1000
_SUPERSCRIPTS = str.maketrans("0123456789+-−=()n", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻⁼⁽⁾ⁿ")
_SUBSCRIPTS = str.maketrans("0123456789+-−=()n", "₀₁₂₃₄₅₆₇₈₉₊₋₋₌₍₎ₙ")


class Reading:
    """A `place` is a kind and a number, such as page 3."""

    def __init__(self, ocr_seconds: float) -> None:
        self._ocr_until = time.monotonic() + ocr_seconds
        self._notes: defaultdict[tuple[str, str], set[int]] = defaultdict(set)
        self._recognised: dict[int, str] = {}

    def note(self, what: str, place: tuple[str, int] | None = None) -> None:
        kind, number = place or ("", 0)
        self._notes[what, kind].add(number)

    def warning(self) -> str | None:
        notes = [what + _listed(kind, sorted(numbers)) for (what, kind), numbers in self._notes.items()]
        return "; ".join(notes) or None

    def has_time_for(self, place: tuple[str, int]) -> bool:
        if time.monotonic() < self._ocr_until:
            return True
        self.note("the time for OCR ran out, so split the file to have the rest read", place)
        return False

    def ocr(self, picture: "Image", place: tuple[str, int]) -> str:
        """The text in a picture, under `OCR_MARK`, or nothing. A picture that recurs, such as a logo, is read once."""
        if not self.has_time_for(place):
            return ""
        key = hash(picture.tobytes())
        if key not in self._recognised:
            self._recognised[key] = self._recognise(picture, place)
        if not self._recognised[key]:
            return ""
        self.note("text was read by OCR, and may have mistakes", place)
        return f"{OCR_MARK}\n{self._recognised[key]}"

    def _recognise(self, picture: "Image", place: tuple[str, int]) -> str:
        from PIL import Image

        paper = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(paper, picture.convert("RGBA")).convert("RGB")
        found = _engine()(picture)
        if not getattr(found, "txts", None) and max(picture.size) > _COARSE_PIXELS:
            picture.thumbnail((_COARSE_PIXELS, _COARSE_PIXELS))  # enlarged, jagged letters are not taken for text
            found = _engine()(picture)
        if not getattr(found, "txts", None):
            return ""
        lines: list[list[tuple[float, str]]] = []
        bottom = 0.0
        for box, text, score in zip(found.boxes, found.txts, found.scores, strict=True):
            if score >= _SURE:
                if not lines or box[:, 1].mean() > bottom:
                    lines.append([])
                    bottom = box[:, 1].max()
                lines[-1].append((box[:, 0].min(), text))
        if sum(map(len, lines)) < 0.8 * len(found.txts):
            self.note("text that OCR could not make out was left out", place)
        return "\n".join(" ".join(text for _, text in sorted(line)) for line in lines)


@cache
def _engine() -> Any:
    """Its models are in its wheel."""
    from rapidocr import RapidOCR

    return RapidOCR(
        params={
            "Global.log_level": "critical",
            "Global.text_score": 0.0,
            "Det.limit_type": "max",  # or it would enlarge each small picture
            "Det.limit_side_len": 1280,
            "EngineConfig.onnxruntime.intra_op_num_threads": 2,
        }
    )


def _listed(kind: str, numbers: list[int]) -> str:
    if not kind:
        return ""
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    listed = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)
    return f" ({kind}{'s' * (len(numbers) > 1)} {listed})"


def shifted(text: str, *, up: bool) -> str:
    """A superscript or a subscript in plain characters, so that 10³ does not become 103."""
    characters = _SUPERSCRIPTS if up else _SUBSCRIPTS
    word = text.strip()
    if all(ord(character) in characters for character in word):
        return text.translate(characters)
    if word in ("st", "nd", "rd", "th", "er", "e") or not any(map(str.isalnum, word)):
        return text
    return text.replace(word, f"{'^' if up else '_'}({word})")
