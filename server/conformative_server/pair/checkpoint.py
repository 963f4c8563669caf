"""Whether a model exists and its files are whole. No weights are downloaded."""

import json
import os
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Literal
from zipfile import is_zipfile

from conformative import UserError

# The weight files that vLLM may read, and the index that lists their shards.
MISTRAL = "consolidated*.safetensors", "consolidated.safetensors.index.json"
SAFETENSORS = "*.safetensors", "model.safetensors.index.json"
BIN = "*.bin", "pytorch_model.bin.index.json"
PT = "*.pt", None
# Each loader takes the first of its kinds that a model has. vLLM's other loaders would read the
# instruct's checkpoint and leave the base's weights unset.
LOAD_FORMATS: dict[str, list[tuple[str, str | None]]] = {
    "auto": [MISTRAL, SAFETENSORS, BIN, PT],
    "hf": [SAFETENSORS, BIN, PT],
    "mistral": [MISTRAL],
    "safetensors": [SAFETENSORS],
    "fastsafetensors": [SAFETENSORS],
    "pt": [PT],
}
# With these, vLLM does not look for a name on the Hugging Face Hub.
OTHER_SOURCES = "VLLM_USE_MODELSCOPE", "VLLM_MODEL_REDIRECT_PATH"
CONFIG = "config.json"
PICKLE_START = b"\x80"  # of torch's files before they were zip archives


@dataclass(frozen=True)
class Checkpoint:
    role: Literal["instruct", "base", "parent"]  # A parent is named by a model's card.
    name: str
    revision: str | None = None
    token: str | bool | None = None

    def error(self, cause: str) -> UserError:
        return UserError(f"Cannot load the {self.role} model {self.name}: {cause}")

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_dir()

    def find(self) -> Path | None:
        """Its folder, perhaps in the Hub's cache, or None if only vLLM can tell."""
        if self.is_local:
            return Path(self.name)
        return config.parent if (config := self.file(CONFIG)) else None

    def file(self, filename: str) -> Path | None:
        """One of its files, or None if it has none of that name or only vLLM can tell.

        Raises `UserError` if there is no such model, or it is out of reach.
        """
        from huggingface_hub import errors, hf_hub_download, is_offline_mode

        if self.is_local:
            return file if (file := Path(self.name, filename)).exists() else None
        if "://" in self.name or any(map(os.environ.get, OTHER_SOURCES)):
            return None
        try:
            path = hf_hub_download(self.name, filename, revision=self.revision, token=self.token)
            return Path(path)
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.HFValidationError:
            cause = "there is no such folder. Check its spelling."
        except errors.GatedRepoError:
            cause = "it is gated. Accept its licence on huggingface.co and set HF_TOKEN."
        except errors.RevisionNotFoundError:
            cause = f"it has no revision {self.revision}."
        except errors.RepositoryNotFoundError:
            cause = (
                "there is no such folder, and no such model on the Hugging Face Hub. "
                "Check its spelling. If it is private, set HF_TOKEN."
            )
        except OSError as error:
            if is_offline_mode() and filename != CONFIG and self.find():
                return None
            reason = " ".join(str(error.__cause__ or error).split())
            cause = "there is no such folder, and " + (
                f"HF_HUB_OFFLINE is set. Check its spelling, or first run: hf download {self.name}"
                if is_offline_mode()
                else f"asking the Hugging Face Hub failed. Check its spelling. ({reason})"
            )
        raise self.error(cause) from None

    def source(self) -> str:
        """What to tell vLLM to load. Offline, it can learn a model's format only from a folder."""
        from huggingface_hub import is_offline_mode

        folder = self.find()
        cached = is_offline_mode() and folder and self._weight_files(folder, "auto")
        return str(folder) if cached else self.name

    def check_weights(self, load_format: str = "auto", download_dir: str | None = None) -> bool:
        """Whether they are on disk. Raises `UserError` if damaged, or no download will help."""
        from huggingface_hub import is_offline_mode

        if (folder := self.find()) is None or load_format not in LOAD_FORMATS:
            return False
        if download_dir and not Path(self.source()).is_dir():
            folder = Path(download_dir, *folder.parts[-3:])  # models--ORG--NAME/snapshots/COMMIT
        files = self._weight_files(folder, load_format)
        for file in files:
            if file.exists() and not _is_whole(file):
                # In the Hub's cache the file is a link, which a download would only make again.
                remedy = f"Delete {file.resolve()} and fetch it again."
                raise self.error(f"{file.name} is cut short or damaged. {remedy}")
        missing = [file.name for file in files if not file.exists()]
        if files and not missing:
            return True

        patterns = [pattern for pattern, _ in LOAD_FORMATS[load_format]]
        cause = f"its weights are missing ({', '.join(missing) or 'no ' + ' or '.join(patterns)})."
        if self.is_local:
            raise self.error(f"{cause} Copy or download them there.")
        if is_offline_mode():
            raise self.error(f"{cause} HF_HUB_OFFLINE is set, so run: hf download {self.name}")
        if not self._hub_may_have(patterns):
            raise self.error(f"{cause} The Hugging Face Hub has none either.")
        return False

    def _weight_files(self, folder: Path, load_format: str) -> list[Path]:
        """The files that vLLM would expect in `folder`."""
        for pattern, index in LOAD_FORMATS[load_format]:
            files = {file for file in folder.glob(pattern) if file.name != "training_args.bin"}
            if index and (folder / index).exists():
                try:
                    shards = json.loads((folder / index).read_bytes())["weight_map"].values()
                except (ValueError, KeyError):
                    raise self.error(f"{folder / index} is cut short or damaged.") from None
                listed = {folder / shard for shard in shards}
                files = listed if files or any(map(Path.exists, listed)) else files
            if files:
                return sorted(files)
        return []

    def _hub_may_have(self, patterns: list[str]) -> bool:
        from huggingface_hub import HfApi

        try:
            names = HfApi().list_repo_files(self.name, revision=self.revision, token=self.token)
        except Exception:  # The download will succeed or say why not.
            return True
        return any(fnmatch(name, pattern) for name in names for pattern in patterns)


def _is_whole(file: Path) -> bool:
    from safetensors import SafetensorError, safe_open

    if file.suffix != ".safetensors":
        with file.open("rb") as stream:
            return stream.read(1) == PICKLE_START or is_zipfile(stream)
    try:
        with safe_open(file, "numpy"):  # It compares the file's length with its header.
            return True
    except SafetensorError:
        return False
