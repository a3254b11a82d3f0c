"""What a model's keyword arguments ask of its scores."""

from typing import Any

# Each changes the result, and neither the ops nor the mask would carry it.
REFUSED = ("sinks", "head_mask")
_OUR_NAMES = (("scaling", "scale"), ("s_aux", "sinks"))
_OFF_AT_ZERO = (("softcap", "softcap"), ("dropout", "dropout_p"))


def score_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """As the ops name them. Models also pass on much that is not about attention, so other names are ignored."""
    for name in REFUSED:
        if arguments.get(name) is not None:
            raise NotImplementedError(f'this model passes {name} to its attention, which attn_ops lacks. Use "eager"')
    if arguments.get("output_attentions"):
        raise NotImplementedError('output_attentions needs weights that attn_ops never forms. Use "eager"')
    options = {}
    for theirs, ours in _OUR_NAMES:
        if arguments.get(theirs) is not None:
            options[ours] = arguments[theirs]
    for theirs, ours in _OFF_AT_ZERO:
        if arguments.get(theirs):
            options[ours] = arguments[theirs]
    return options
