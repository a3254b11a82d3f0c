"""Whether the values are a view of the keys is known for each call, in eager and compiled code alike."""

import pytest
import torch
from support.recording import look_up_every_call
from support.traced_calls import fresh_compiler  # noqa: F401

import attn_ops
from attn_ops._ops import run
from attn_ops._problem import Problem, decode_problem

pytestmark = pytest.mark.each_torch

KEYS, OTHERS = torch.zeros(2, 4, 8, 1, 576)


@pytest.mark.parametrize(
    ("values", "latent"),
    [
        (KEYS[..., :512], True),
        (KEYS.view(4, 8, 576)[..., :512].unsqueeze(2), True),  # another stride for the one head
        (OTHERS[..., :512], False),
        (KEYS[..., 64:], False),
        (KEYS.flatten()[: 32 * 512].view(4, 8, 1, 512), False),
        (KEYS[:1, ..., :512].expand(4, -1, -1, -1), False),
    ],
)
def test_only_the_keys_first_elements_count_and_the_signature_tells(values, latent):
    view, call = (decode_problem(torch.zeros(4, 2, 576), KEYS, v, None) for v in (KEYS[..., :512], values))
    assert call.is_latent == latent
    assert latent or (call.signature(), run.settings_of(call)) != (view.signature(), run.settings_of(view))


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_code_passes_the_view_and_no_copy(device, monkeypatch, dynamic):
    seen, launch_for = [], run.launch_for
    look_up_every_call(monkeypatch)
    monkeypatch.setattr(run, "launch_for", lambda c: (isinstance(c, Problem) and seen.append(c), launch_for(c))[1])

    def step(q, k, layers, slots, table, lengths, out):
        keys = layers[1]
        attn_ops.write_cache(k, None, keys, None, slots)
        attn_ops.paged_into(out, q, keys, keys[..., :512], table, lengths)
        tokens = keys.flatten(0, 1)[:, None]
        listed = attn_ops.paged(q, tokens, tokens[..., :512], table, lengths // 4)
        return listed, attn_ops.decode_with_lse(q, keys[:3], keys[:3, ..., :512], lengths)[0]

    q, k, layers, out = (
        torch.randn(shape, dtype=torch.float16, device=device)
        for shape in ((3, 2, 576), (3, 1, 576), (2, 6, 8, 1, 576), (3, 2, 512))
    )
    index = torch.arange(6, device=device)
    arguments = q, k, layers, index[:3] * 9, index.view(3, 2).clone(), index[:3] + 4, out
    got = (*torch.compile(step, fullgraph=True, dynamic=dynamic)(*arguments), out.clone())
    assert [call.is_latent for call in seen] == [True] * 3
    torch.testing.assert_close(got, (*step(*arguments), out), rtol=0, atol=0)
