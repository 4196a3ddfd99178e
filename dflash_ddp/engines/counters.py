"""A running server's own count of accepted drafts. The names are those of vLLM 0.33.0 and SGLang 0.5.23."""

import re
from typing import Any

import httpx

from dflash_ddp.config import Settings
from dflash_ddp.core.console import Progress
from dflash_ddp.core.errors import UserError
from dflash_ddp.engines.endpoints import KEY_VARIABLE, chat_endpoint, key_header


def served_acceptance(settings: Settings, prompts: list[list[int]]) -> dict[str, Any]:
    """Prompts go as token ids, so that the server's chat template plays no part."""
    root = chat_endpoint(settings.evaluate.url, "evaluate.url").removesuffix("/chat/completions").removesuffix("/v1")
    try:
        with httpx.Client(base_url=root, headers=key_header(), timeout=httpx.Timeout(600, connect=10)) as client:
            model = client.get("/v1/models").raise_for_status().json()["data"][0]
            count = {"vllm": _count_vllm, "sglang": _count_sglang}.get(model["owned_by"])
            if count is None:
                raise UserError(f"evaluate.url={root} is neither vLLM nor SGLang, so its counters are unknown.")
            rounds, accepted = count(client, model["id"], prompts, settings)
    except httpx.HTTPStatusError as error:
        status = error.response.status_code
        remedy = f"Put its key in {KEY_VARIABLE}." if status in (401, 403) else "See the server's log."
        raise UserError(f"evaluate.url={root} answered {error.request.url.path} with {status}. {remedy}") from None
    except httpx.HTTPError as error:
        raise UserError(f"evaluate.url={root} does not answer ({error}); start the server first.") from None
    except (ValueError, LookupError, TypeError):
        raise UserError(f"evaluate.url={root} does not answer as vLLM or SGLang does; check the address.") from None
    if not rounds:
        raise UserError(
            f"The server at evaluate.url={root} answered, but is not speculating: it counted no drafts. Start it with "
            "the command in the drafter's README.md, and vLLM without --disable-log-stats."
        )
    return {"engine": model["owned_by"], "acceptance_length": 1 + accepted / rounds, "rounds": rounds}


def _sampling(settings: Settings) -> dict[str, float]:
    """Spelt out, since a server takes what is missing from the model's generation_config.json."""
    keys = settings.evaluate
    return {"temperature": keys.temperature, "top_p": keys.top_p, "top_k": keys.top_k or -1, "repetition_penalty": 1}


def _count_vllm(client: httpx.Client, model: str, prompts: list[list[int]], settings: Settings) -> tuple[int, int]:
    """Its counters span all requests, so the server should be otherwise idle."""

    def counters() -> list[int]:
        page = client.get("/metrics").raise_for_status().text
        patterns = (rf"^vllm:spec_decode_num_{name}_total(?:{{.*}})? (\S+)" for name in ("drafts", "accepted_tokens"))
        return [round(sum(map(float, re.findall(pattern, page, re.MULTILINE)))) for pattern in patterns]

    before, progress = counters(), Progress("Served", len(prompts))
    for prompt in prompts:
        request = {"model": model, "prompt": prompt, "max_tokens": settings.evaluate.max_new_tokens}
        client.post("/v1/completions", json=request | _sampling(settings)).raise_for_status()
        progress.advance()
    after = counters()
    return after[0] - before[0], after[1] - before[1]


def _count_sglang(client: httpx.Client, _model: str, prompts: list[list[int]], settings: Settings) -> tuple[int, int]:
    sampling = _sampling(settings) | {"max_new_tokens": settings.evaluate.max_new_tokens}
    rounds, accepted, progress = 0, 0, Progress("Served", len(prompts))
    for prompt in prompts:
        reply = client.post("/generate", json={"input_ids": prompt, "sampling_params": sampling}).raise_for_status()
        counts = reply.json()["meta_info"]
        if counts.get("spec_verify_ct"):
            rounds, accepted = rounds + counts["spec_verify_ct"], accepted + counts["spec_num_correct_drafts"]
        progress.advance()
    return rounds, accepted
