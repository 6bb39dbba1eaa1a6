"""Finds a model's files: in a folder, or on the Hugging Face Hub."""

import logging
import os
import re
from functools import cached_property
from pathlib import Path

from cudaconvnet.support.errors import ConvnetError

CONFIG, WEIGHTS, CARD = "config.json", "model.safetensors", "README.md"

_REPOSITORY = re.compile(r"(?:hf[-_]hub:)?(\w[\w.-]*/\w[\w.-]*)", re.ASCII)


class ModelFiles:
    def __init__(self, source: str) -> None:
        """A folder, one of the files in it, or a name such as timm/resnet18.a1_in1k."""
        self._folder, self._weights, self.name = None, WEIGHTS, source
        path = Path(source)
        if os.path.isdir(source):
            self._folder, self.name = path, path.resolve().name
        elif os.path.isfile(source):
            self._folder, self.name = path.parent, path.absolute().parent.name
            self._weights = WEIGHTS if path.name == CONFIG else path.name
        elif (match := _REPOSITORY.fullmatch(source)) and path.suffix not in {".safetensors", ".json"}:
            self.name = match[1]
        else:
            raise ConvnetError(
                f"there is no file or folder {source}, and the hub's names are like timm/resnet18.a1_in1k"
            )

    def required(self, name: str) -> Path:
        name = self._weights if name == WEIGHTS else name
        if path := self._find(name):
            return path
        advice = "; pickled weights are not read, since they can run code" if name == WEIGHTS else ""
        raise ConvnetError(f"{self._folder or self.name} has no {name}{advice}")

    def card(self) -> str:
        """Empty if there is none, or none in the cache of a machine that is offline."""
        try:
            path = self._find(CARD)
        except ConvnetError:
            return ""
        return path.read_text("utf-8-sig", errors="replace") if path else ""

    def _find(self, name: str) -> Path | None:
        if self._folder:
            return self._folder / name if (self._folder / name).is_file() else None
        return _download(self.name, name, self._outage)

    @cached_property
    def _outage(self) -> Exception | None:
        """Why the hub gives no answer. A download would find that out only after 20 seconds of retries."""
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url  # slow to import

        try:
            get_hf_file_metadata(hf_hub_url(self.name, CONFIG))
        except errors.HfHubHTTPError:
            return None
        except Exception as error:  # which ones a broken connection raises depends on the hub's HTTP client
            return error
        return None


def _download(repository: str, name: str, outage: Exception | None) -> Path | None:
    """Through the hub's own cache, which also serves when there is no network."""
    from huggingface_hub import errors, hf_hub_download

    log = logging.getLogger("huggingface_hub")
    level = log.level
    log.setLevel(logging.ERROR)  # it reports each attempt, and one line is enough
    local_copy = f"put its {CONFIG} and {WEIGHTS} in a folder, and import that folder"
    try:
        return Path(hf_hub_download(repository, name, local_files_only=outage is not None))
    except errors.GatedRepoError as error:
        raise ConvnetError(f"{repository} is gated: accept its terms on the hub, and set HF_TOKEN") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ConvnetError(f"{repository} is neither a folder nor a model that the hub offers") from error
    except Exception as error:
        if isinstance(error, errors.EntryNotFoundError) and not isinstance(
            error, errors.LocalEntryNotFoundError
        ):
            return None
        cause = outage or error.__cause__ or error
        reason = getattr(cause, "strerror", None) or next(iter(str(cause).splitlines()), type(cause).__name__)
        raise ConvnetError(
            f"cannot download {repository} ({reason}); to use a local copy, {local_copy}"
        ) from error
    finally:
        log.setLevel(level)
