"""Estimate how a pair fits your GPUs, and print the flags to use. It downloads no weights."""

import argparse
import shlex

from conformative import UserError
from conformative_server.commands.flags import pair_parser
from conformative_server.commands.tables import markdown
from conformative_server.pair.families import read_pair
from conformative_server.pair.shape import Shape
from conformative_server.pair.sizing import GIB, choose, layouts, read_shape

MAX_GPUS = 1024
MAX_GPU_GIB = 1024


def main(argv: list[str]) -> int:
    args = parse(argv)
    pair = read_pair(args.instruct, vars(args))
    models = [read_shape(model, pair) for model in pair.checkpoints(args.instruct, args.revision)]
    shortest = min(models, key=lambda model: model.max_context)
    context = args.context or min(4096, shortest.max_context)
    if context > shortest.max_context:
        raise UserError(
            f"--context is beyond the {shortest.max_context} tokens that {shortest.name} reads."
        )
    gpu_bytes = args.gpu_memory * GIB

    print(markdown([_model_row(model, context) for model in models]))
    print(f"\nEstimates for {args.gpus} x {args.gpu_memory:g} GiB, {context:,} tokens a request:\n")
    rows = [
        {
            "Serving": serving,
            "Layout": " ".join(layout.flags(served)) or "one GPU",
            "Weights/GPU, GiB": f"{layout.weight_bytes(served) / GIB:.1f}",
            "Longest context": f"{layout.longest_context(served, gpu_bytes):,}",
            "Requests at once": f"{layout.requests(served, gpu_bytes, context):,}",
        }
        for serving, served in [*[("pair", models)] * pair.has_base, ("instruct alone", models[:1])]
        for layout in layouts(served, args.gpus)
    ]
    if not rows:
        raise UserError(f"These models cannot be split over {args.gpus} GPUs. Try fewer.")
    print(markdown(rows))

    if (best := choose(models, args.gpus, gpu_bytes, context)) is None:
        raise UserError(
            "The pair does not fit. Try more GPUs, a shorter --context, a smaller --base or "
            "--base-quantization fp8."
        )
    command = ["conformative", "serve", args.instruct, "--base", pair.base]
    for name in "revision", "base_revision", "base_quantization":
        command += [f"--{name.replace('_', '-')}", value] if (value := getattr(args, name)) else []
    command += ["--expose-base"] * pair.expose_base
    print(f"\n{shlex.join(command)}", *best.flags(models), "--max-model-len", context)
    return 0


def _model_row(model: Shape, context: int) -> dict[str, str]:
    return {
        "Model": model.name,
        "Weights, billions": f"{model.num_weights / 1e9:.1f}",
        "Active": f"{model.active_weights / 1e9:.1f}",
        "Bits": str(model.layer_bits),
        "GiB": f"{model.weight_bytes() / GIB:.1f}",
        "Cache/request, MiB": f"{model.request_bytes(context) / 2**20:,.0f}",
        "Context": f"{model.max_context:,}",
    }


def parse(argv: list[str]) -> argparse.Namespace:
    parser = pair_parser("plan", __doc__)
    add = parser.add_argument
    add("--gpus", type=int, default=1, metavar="N", help="(default: %(default)s)")
    add("--gpu-memory", type=float, default=80, metavar="GIB", help="of each (default: 80)")
    add("--context", type=int, metavar="TOKENS", help="prompt plus reply (default: up to 4096)")
    args = parser.parse_args(argv)
    if not 1 <= args.gpus <= MAX_GPUS:
        parser.error(f"--gpus must be from 1 to {MAX_GPUS}")
    if not 0 < args.gpu_memory <= MAX_GPU_GIB:
        parser.error(f"--gpu-memory is one GPU's memory in GiB, up to {MAX_GPU_GIB}")
    if args.context is not None and args.context < 1:
        parser.error("--context must be 1 or more")
    return args
