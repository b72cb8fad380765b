import pytest

from jaxdraft.credentials import redact, secrets_in


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("http://me:made-up-pw@127.0.0.1:8000/v1", "http://127.0.0.1:8000/v1"),
        ("https://made-up-pw@host/v1", "https://host/v1"),
        ("http://me:made-up-pw/a,b@c#d@host", "http://host"),
        ("me:made-up-pw@host:8000", "host:8000"),
        ("made-up-pw@host:8000", "host:8000"),
        ("http://a:made-up-pw@one:1,http://b:made-up-pw@two:2", "http://one:1,http://two:2"),
        ("not 'http://host/v1?api_key=made-up-pw&x=1'.", "not 'http://host/v1?api_key=***&x=1'."),
        ("HF_TOKEN=made-up-pw vllm serve T", "HF_TOKEN=*** vllm serve T"),
        ("AWS_SECRET_ACCESS_KEY='made-up-pw too' vllm", "AWS_SECRET_ACCESS_KEY=*** vllm"),
        ("HTTPS_PROXY=http://me:made-up-pw@proxy:3128 vllm", "HTTPS_PROXY=http://proxy:3128 vllm"),
        ("vllm serve T --api-key made-up-pw second-key --port 1", "vllm serve T --api-key *** --port 1"),
        ("vllm serve T --hf_token=made-up-pw", "vllm serve T --hf_token=***"),
        ("{'api_key': ['made-up-pw'], 'port': 1}", "{'api_key': ***, 'port': 1}"),
        ('{"hf_token":"made-up-pw"}', '{"hf_token":***}'),
        ("Authorization: Bearer made-up-pw", "Authorization: Bearer ***"),
    ],
)
def test_a_secret_is_found_and_left_out(text, wanted):
    assert redact(text) == wanted
    assert any("made-up-pw" in secret for secret in secrets_in(text))


@pytest.mark.parametrize(
    "text",
    [
        "--max-new-tokens 512 --mask-token-id 3 --num-key-value-heads 4 --stages 1e6:tokens_per_step=8",
        '{"eos_token": "</s>", "enable_thinking": false}',
        "/home/me@corp/data.jsonl, hf://datasets/owner/name@main and owner/model@v2",
        "http://127.0.0.1:8000 answered 401. Set VLLM_API_KEY to its key, and write to me@example.com.",
    ],
)
def test_other_text_stays_as_it_is(text):
    assert redact(text) == text and not secrets_in(text)


def test_a_secret_is_known_by_its_value_in_any_form(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "made-up-key")
    monkeypatch.setenv("OPENAI_API_KEY", "EMPTY")
    known = secrets_in("vllm serve T --api-key made-up-pw")
    assert redact("made-up-key and made-up-pw are EMPTY", known) == "*** and *** are EMPTY"
