"""Everything that we change in vLLM. To move to a new vLLM, walk down `HOOKS`.

vLLM calls `register` in each of its processes, which only adds a model under a name of its own. A
process gets the hooks when a pair's configuration is made in it or arrives in it.
"""

from collections.abc import Callable
from functools import cache, wraps
from inspect import getmembers, isfunction
from pkgutil import resolve_name
from typing import Any, NamedTuple

from conformative import UserError
from conformative_server.pair.compatibility import check_vllm_version
from conformative_server.pair.config import ARCHITECTURE


class Hook(NamedTuple):
    target: str  # a function of vLLM's
    wrapper: str  # one of ours, which is called with the target and the target's arguments
    reason: str
    test: str  # fails if the hook no longer does its job
    workers_only: bool = False  # Importing its target elsewhere would be slow.


HOOKS = (
    Hook(
        "vllm.entrypoints.generate.api_router:init_generate_state",
        "api.handlers:init_state",
        "Swaps the request handlers for our subclasses. Endpoint plugins load only when "
        "VLLM_PLUGINS names them, and never in the batch runner.",
        "test_plain_vllm_serve_gets_the_layer",
    ),
    Hook(
        "vllm.entrypoints.launchers.api_server.entry:serve_http",
        "api.app:serve_http",
        "Adds our middleware and routes. --middleware can be left off a plain `vllm serve`, and "
        "cannot withdraw a route.",
        "test_every_route_but_probes_and_pages_needs_the_key",
    ),
    Hook(
        "vllm.entrypoints.launchers.launcher:NoSignalServer.__init__",
        "api.app:init_server",
        "A hook that vLLM no longer calls raises nothing, so this looks for the two above.",
        "test_a_pair_that_missed_its_set_up_is_not_served",
    ),
    Hook(
        "vllm.v1.engine.async_llm:AsyncLLM.generate",
        "api.dispatch:generate",
        "Gives a request its plan, and turns one with `spread` into several.",
        "test_it_keeps_whole_ordinary_samples_and_stops_the_rest",
    ),
    Hook(
        "vllm.v1.engine.input_processor:InputProcessor.process_inputs",
        "engine.admission:process_inputs",
        "Every request passes here, and no public hook reaches `cache_salt`.",
        "test_requests_that_read_differently_share_no_blocks",
    ),
    Hook(
        "vllm.v1.request:Request.from_engine_core_request",
        "engine.scheduling:convert_request",
        "The scheduler must count and hash what both towers read.",
        "test_exact_when_chunked_preempted_and_cached",
    ),
    Hook(
        "vllm.config:SchedulerConfig.get_scheduler_cls",
        "engine.scheduling:scheduler_class",
        "Subclasses the scheduler that vLLM picks. --scheduler-cls would replace that choice.",
        "test_scores_that_are_not_numbers_get_500",
    ),
    Hook(
        "vllm.v1.worker.gpu.cudagraph_utils:ModelCudaGraphManager.capture",
        "engine.graphs:capture",
        "A full graph replays no Python, so skipping a tower takes a graph of its own.",
        "test_a_tower_that_no_request_reads_is_left_out",
        workers_only=True,
    ),
)


@cache
def register() -> None:
    from vllm import ModelRegistry
    from vllm.model_executor.models import config, registry

    ModelRegistry.register_model(ARCHITECTURE, f"conformative_server.engine.model:{ARCHITECTURE}")
    try:
        check_vllm_version()
    except UserError:
        return  # Other models still work. Loading a pair imports `engine`, which raises this again.
    from conformative_server.engine.configuration import PairSetup

    config.register_model_config(ARCHITECTURE, PairSetup)
    # `--model-impl transformers` is for the towers, and vLLM would take it to replace the pair.
    # Guarded by test_llama_through_transformers_as_on_a_gpu.
    registry._TRANSFORMERS_SUPPORTED_MODELS[ARCHITECTURE] = "", ARCHITECTURE


def install(*, worker: bool = False) -> None:
    """Raises if a target is gone, since ordinary sampling would pass for mixing."""
    for hook in HOOKS:
        if worker or not hook.workers_only:
            _apply(hook)


def subclass(theirs: type, ours: type) -> type:
    """`theirs` with the methods of `ours`. Raises unless just those marked `@override` do so."""
    for name, method in getmembers(ours, isfunction):
        is_ours = method.__module__.startswith(__package__) and not name.startswith("__")
        if is_ours and hasattr(method, "__override__") != hasattr(theirs, name):
            raise AttributeError(f"vLLM's {theirs.__name__} has gained or lost the method {name}")
    return type(theirs.__name__, (ours, theirs), {})


@cache
def _apply(hook: Hook) -> None:
    target = resolve_name(hook.target)

    @wraps(target)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return _wrapper(hook)(target, *args, **kwargs)

    owner, _, name = hook.target.replace(":", ".").rpartition(".")
    setattr(resolve_name(owner), name, wrapped)


@cache
def _wrapper(hook: Hook) -> Callable[..., Any]:
    """Imported at its first call, so that an engine never loads the HTTP layer."""
    return resolve_name(f"conformative_server.{hook.wrapper}")
