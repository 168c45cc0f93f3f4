"""An image as a source lists it, before anything has been checked."""

from dataclasses import dataclass, field
from pathlib import Path

MAX_CAPTION_CHARACTERS = 100_000
TRIGGER = "[trigger]"  # ai-toolkit replaces it


@dataclass
class Found:
    where: str
    content: Path | bytes
    captions: list[str] = field(default_factory=list)  # its own; one of them is chosen each time
    folder_caption: str = ""
    repeats: int = 1
    problem: str = ""
    companions: list[Path] = field(default_factory=list)  # the images in its row's other columns, such as its mask

    def add_caption(self, text: str) -> None:
        """Line breaks and runs of spaces are how a caption was saved, not part of it."""
        if len(text) > MAX_CAPTION_CHARACTERS:
            self.problem = f"its caption has over {MAX_CAPTION_CHARACTERS:,} characters"
        elif "\0" in text:
            self.problem = "its caption is not UTF-8 text"
        elif TRIGGER in text.lower():
            self.problem = f"its caption has the placeholder {TRIGGER}; write your trigger word in its place"
        elif caption := " ".join(text.split()):
            self.captions.append(caption)
