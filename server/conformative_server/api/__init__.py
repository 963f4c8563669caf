"""What a pair adds to vLLM's own server and batch runner. Other models get none of it."""

from functools import wraps
from typing import Any

from conformative_server.api import orphans
from conformative_server.pair.config import PairConfig


def install() -> None:
    _extend_set_up()
    _check_before_listening()
    orphans.install()


def _extend_set_up() -> None:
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
            if "input_file" not in state.args:  # Only the batch runner has one, and it has no app.
                app.extend(state.app)

    api_router.register_generate_api_routers = register_and_remember
    api_router.init_generate_state = init_and_extend


def _check_before_listening() -> None:
    """A wrapper that vLLM no longer calls raises nothing, so look at the result too.

    Guarded by test_a_pair_that_missed_its_set_up_is_not_served.
    """
    from vllm.engine.protocol import EngineClient
    from vllm.entrypoints.launchers.launcher import NoSignalServer

    init_server = NoSignalServer.__init__

    @wraps(init_server)
    def check_and_init(self: NoSignalServer, config: Any, *args: Any, **kwargs: Any) -> None:
        from conformative_server.api.access import Access

        app = config.app
        engines = (v for name in app.state if isinstance(v := app.state[name], EngineClient))
        serves_pair = any(PairConfig.of(engine.model_config) for engine in engines)
        if serves_pair and Access not in (middleware.cls for middleware in app.user_middleware):
            raise RuntimeError("This vLLM set up its server without a pair's options and guards.")
        init_server(self, config, *args, **kwargs)

    NoSignalServer.__init__ = check_and_init
