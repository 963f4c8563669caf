"""Runs a search in `vllm.LLM`, which shows no sample until it ends, so spares are drawn whole."""

from typing import Any

from vllm import LLM

from conformative_server.engine.plan import Plan
from conformative_server.engine.search import Search
from conformative_server.engine.towers import Towers


class SpreadingLLM(LLM):
    """Relies on `generate` and `chat` passing both methods. Guarded by TestOffline."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._searches: dict[str, Search] = {}

    def _add_request(self, prompt: Any, params: Any, *args: Any, **kwargs: Any) -> str:
        plan = Plan.of(params, Towers.of(self.model_config))
        if not plan.spread:
            return super()._add_request(prompt, plan.attached_to(params), *args, **kwargs)
        search = Search(params, plan, self.model_config, prompt)
        search.join(caller=(id(self),), address=None)
        wider = search.candidate(0, params.n + search.num_spare(params.n))
        request_id = super()._add_request(prompt, wider, *args, **kwargs)
        self._searches[request_id.partition("-")[0]] = search  # less vLLM's random suffix
        return request_id

    def _run_engine(self, *args: Any, **kwargs: Any) -> list[Any]:
        outputs = super()._run_engine(*args, **kwargs)
        searches, self._searches = self._searches, {}
        for output in outputs:
            if search := searches.get(output.request_id):
                openings = [search.opening().read(sample) for sample in output.outputs]
                best, _ = search.choose(openings, search.params.n)
                search.keep([openings[i] for i in best])
                output.outputs = [output.outputs[i] for i in best]
                for index, sample in enumerate(output.outputs):
                    search.hand_over(sample, index)
        return outputs
