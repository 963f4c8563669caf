"""Resumable batch generation against Conformative or any OpenAI-compatible server.

prompts = read_prompts("prompts.csv")  # or [Prompt("A heist", incipit="The vault"), "A duel"]
run = generate(prompts, "runs/a", Settings(gamma=0.5), Server(url="localhost:8000"), n=50)
for sample in run.samples():  # later: Run("runs/a").samples()
    print(sample.text)  # sample.incipit + sample.continuation
"""

from conformative_client.exporting import export
from conformative_client.generation import agenerate, generate
from conformative_client.prompts import Prompt, read_prompts
from conformative_client.records import Record, read_records
from conformative_client.run import Failure, IncompleteRun, Manifest, Run, Sample, ServedModel
from conformative_client.settings import Server, Settings, Shard

__all__ = [
    "Failure",
    "IncompleteRun",
    "Manifest",
    "Prompt",
    "Record",
    "Run",
    "Sample",
    "ServedModel",
    "Server",
    "Settings",
    "Shard",
    "agenerate",
    "export",
    "generate",
    "read_prompts",
    "read_records",
]
