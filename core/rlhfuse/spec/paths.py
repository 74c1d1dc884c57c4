"""The fields of a manifest that name files and models."""

from collections.abc import Callable

from rlhfuse.spec.job import HUB_SCHEME, RLHFJob

Mapper = Callable[[str, str], str]
"""From a path and its field to the path that replaces it."""


def is_surely_folder(model: str) -> bool:
    """No hub name looks like this."""
    return model.startswith((".", "/", "~")) or model.count("/") > 1


def map_paths(job: RLHFJob, *, file: Mapper, model: Mapper) -> RLHFJob:
    document = job.model_dump(exclude_unset=True)
    spec = document["spec"]
    if not spec["data"]["path"].startswith(HUB_SCHEME):
        spec["data"]["path"] = file(spec["data"]["path"], "spec.data.path")
    sections = {f"spec.models.{role}": section for role, section in spec["models"].items() if section}
    sections |= {f"spec.rewards[{index}]": reward for index, reward in enumerate(spec["rewards"])}
    for field, section in sections.items():
        if "path" in section:
            section["path"] = model(section["path"], f"{field}.path")
        elif ".py:" in section["function"]:
            source, _, name = section["function"].rpartition(":")
            section["function"] = f"{file(source, f'{field}.function')}:{name}"
    return RLHFJob.model_validate(document)
