"""The benchmark of eager `generate`, on a small model on the CPU."""

from support.recording import problems  # noqa: F401

from benchmarks import generate

TINY = dict(vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)


def test_each_contender_runs_its_own_attention_for_every_token(problems):  # noqa: F811
    model = generate.random_model(TINY, "cpu")
    generate.seconds(model, "sdpa", 4)
    assert not problems
    generate.seconds(model, "attn_ops", 4)
    assert [p.k.shape[1] for p in problems] == [*range(4, 4 + generate.NEW_TOKENS)]


def test_the_ratio_is_sdpas_time_over_ours(monkeypatch):
    monkeypatch.setattr(generate, "seconds", lambda model, who, prompt: {"attn_ops": 1.0, "sdpa": 2.0}[who])
    assert generate.table_row("row", None, [4, 4, 4]) == "| row | 16.0 | 8.0 | 2.000 | 2.000 to 2.000 |"
