"""What becomes of a caption each time that it trains: its wildcards, the order of its tags, and the trigger word."""

import re
from collections.abc import Callable

from zlaunch.data.images.options import ImageOptions

Uniform = Callable[[], float]  # gives the next random number in [0, 1)

_WILDCARD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


def varies(caption: str, options: ImageOptions) -> bool:
    """Whether the caption can come out in several ways."""
    return _mixes_tags(options) or (options.wildcards and "|" in caption)


def drawn(caption: str, options: ImageOptions, uniform: Uniform) -> str:
    """The caption for one step. The steps are kohya's, in its order, and then the trigger is added if it is missing."""
    if options.wildcards:
        caption = _WILDCARD.sub(lambda match: _one_of(match, uniform), caption).strip()
    if _mixes_tags(options) or (options.keep_separator and options.keep_separator in caption):
        first, loose, last = _tags(caption, options)
        if options.shuffle_tags:
            loose.sort(key=lambda _tag: uniform())
        if options.tag_dropout:
            loose = [tag for tag in loose if uniform() >= options.tag_dropout]
        caption = ", ".join([*first, *loose, *last])
    if options.secondary_separator:
        caption = caption.replace(options.secondary_separator, options.separator)
    if options.trigger and not _has_word(caption, options.trigger):
        caption = f"{options.trigger} {caption}".strip()
    return caption


def as_written(caption: str, options: ImageOptions) -> str:
    """The caption with all of its tags in their order, and the first choice of each wildcard."""
    return drawn(caption, options.without_augmentation(), lambda: 0.0)


def _mixes_tags(options: ImageOptions) -> bool:
    return options.shuffle_tags or options.tag_dropout > 0


def _one_of(wildcard: re.Match[str], uniform: Uniform) -> str:
    if not wildcard[1]:  # A doubled brace stands for itself.
        return wildcard[0][0]
    choices = wildcard[1].split("|")
    return choices[int(uniform() * len(choices))]


def _tags(caption: str, options: ImageOptions) -> tuple[list[str], list[str], list[str]]:
    """The tags that stay first, those that may move or go, and those that stay last."""

    def split(text: str) -> list[str]:
        return [tag.strip() for tag in text.split(options.separator) if tag.strip()]

    if options.keep_separator and options.keep_separator in caption:
        first, _, rest = caption.partition(options.keep_separator)
        loose, _, last = rest.partition(options.keep_separator)
        return split(first), split(loose), split(last)
    tags = split(caption)
    return tags[: options.keep_tags], tags[options.keep_tags :], []


def _has_word(caption: str, word: str) -> bool:
    """Only Latin letters and digits continue a word, since Chinese and Japanese have no spaces."""
    return bool(re.search(rf"(?<![A-Za-z0-9]){re.escape(word)}(?![A-Za-z0-9])", caption))
