"""`castiron serve`"""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from click import command, option

from castiron.cli.options import cache_options, draft_option, model_options, take
from castiron.errors import CastironError
from castiron.models.buffers import CONTEXT
from castiron.runtime.blueprint import MAX_CACHE_TOKENS, Blueprint, LoadOptions

_SEATS_AND_CONTEXTS = {False: (32, 4), True: (128, 32)}  # By whether the device is a GPU.


@command()
@option("--host", help="Default: 127.0.0.1. Any address beyond this machine needs --api-key.")
@option("--port", type=int, help="Default: 8000. 0 takes any that is free.")
@option("--api-key", envvar="CASTIRON_API_KEY", help="The bearer token that clients must send. Or CASTIRON_API_KEY.")
@option("--allow-host", "allow_hosts", multiple=True, help="Another name for this machine, such as a proxy's.")
@option("--allow-origin", "allow_origins", multiple=True, help="A web origin whose pages may call the server.")
@option("--name", help="The model's id in answers. Default: its hub id, or the name of its folder or file.")
@option("--max-queue", type=int, help="How many sequences may wait beyond --max-batch. Default: 256.")
@option("--prefix-cache/--no-prefix-cache", help="Reuse the work on prompts that start alike. Default: on the CPU.")
@option("--random-weights", is_flag=True, help="For load tests. Needs only a config and a tokenizer.")
@draft_option
@model_options
@cache_options
def serve(source: str, name: str | None = None, **given: Any) -> None:
    """Answer OpenAI clients over HTTP.

    By default --max-batch is 32 and the cache holds 4 contexts; on a GPU, 128 and 32. The cache is smaller if it would
    take more than half of the memory that is left.
    """
    if not all(map(find_spec, ("fastapi", "uvicorn", "llguidance"))):
        raise CastironError("The server needs the serve extra. In Castiron's folder, run: pip install '.[serve]'")
    from castiron import server

    access = server.Access(**take(server.Access, given))
    blueprint = _for_many(source, take(LoadOptions, given))
    server.serve(
        blueprint, access, name or (Path(source).resolve().name if os.path.exists(source) else source), **given
    )


def _for_many(source: str, given: dict[str, Any]) -> Blueprint:
    single = Blueprint.read(source, LoadOptions(**given))
    backend, context = single.compiled.backend, single.compiled.bounds[CONTEXT]
    seats, contexts = _SEATS_AND_CONTEXTS[backend.traits.queued]
    plans = [each.compiled.plan for each in (single, single.draft) if each]
    spare = backend.capacity().available - sum(plan.total_bytes for plan in plans)
    contexts = min(contexts, 1 + max(spare, 0) // 2 // sum(len(plan.regions["state"]) for plan in plans))
    sizes: dict[str, Any] = {
        "context": context,
        "max_batch": seats,
        "cache_tokens": min(contexts * context, MAX_CACHE_TOKENS),
    }
    return Blueprint.read(source, LoadOptions(**sizes | given))
