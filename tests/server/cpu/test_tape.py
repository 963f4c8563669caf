import pytest
import torch

from conformative_server.cpu import panels
from conformative_server.cpu.tape import Player


@pytest.mark.parametrize("between", ["view", "relu", "copying view"])
def test_a_player_gives_what_the_function_gives(between):
    torch.manual_seed(0)
    layers = [panels.Panels(torch.randn(64, 64).bfloat16() / 8, int8=False) for _ in range(4)]
    step = {
        "view": lambda x: x.view(-1, 64),
        "relu": torch.relu,
        "copying view": lambda x: x.view(-1, 8, 8).mT.reshape(-1, 64),
    }[between]
    calls = []

    def forward(x):
        calls.append(len(x))
        for layer in layers:
            x = step(layer(x, None, None))
        return x

    inputs = [torch.randn(rows, 64).bfloat16() for rows in (3, 2, 3, 2, 3)]
    with torch.inference_mode():
        expected, player = list(map(forward, inputs)), Player(forward)
        calls.clear()
        assert all(player(x).equal(y) for x, y in zip(inputs, expected, strict=True))
    assert calls == ([3, 2] if between == "view" else [3, 2, 3, 2, 3])
