"""What a pair adds to vLLM's own server and batch runner. Other models get none of it."""

from functools import wraps
from typing import Any

from conformative_server.api import orphans
from conformative_server.pair import PairConfig


def install() -> None:
    """Wrap the two set-up steps that every launcher looks up late, in a module that is cheap.

    vLLM's endpoint plugins would do, but they load only when `VLLM_PLUGINS` names them, and never
    in the batch runner. Guarded by test_plain_vllm_serve_gets_the_layer and test_run_batch.
    """
    from vllm.entrypoints.generate import api_router

    register_routers = api_router.register_generate_api_routers
    init_state = api_router.init_generate_state

    @wraps(register_routers)
    def register_and_remember(app: Any) -> None:
        register_routers(app)
        app.state.app = app  # Only the next step knows the model, and it is given only the state.

    @wraps(init_state)
    async def init_and_extend(engine_client: Any, state: Any, *args: Any, **kwargs: Any) -> None:
        await init_state(engine_client, state, *args, **kwargs)
        if PairConfig.of(engine_client.model_config):
            from conformative_server.api import app, handlers

            handlers.extend(state)
            if hasattr(state, "app"):  # The batch runner has none.
                app.extend(state.app)

    api_router.register_generate_api_routers = register_and_remember
    api_router.init_generate_state = init_and_extend
    orphans.install()
