"""The user's own kubectl, so that their contexts and log-in plug-ins work as they do everywhere else."""

import json
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from tempfile import TemporaryFile
from typing import IO, Any

from rlhfuse.errors import JobError, UserError

Object = dict[str, Any]


@dataclass(frozen=True)
class Kubectl:
    context: str | None
    namespace: str | None

    def __call__(self, *arguments: str, document: Object | None = None) -> str:
        with self.reading(*arguments, document=document) as output:
            return output.read().decode()

    @contextmanager
    def reading(self, *arguments: str, document: Object | None = None) -> Iterator[IO[bytes]]:
        if not shutil.which("kubectl"):
            raise UserError("this command needs kubectl on the PATH")
        options = [f"--{name}={value}" for name, value in vars(self).items() if value]
        with TemporaryFile("w+") as given, TemporaryFile("w+") as errors:
            json.dump(document, given)
            given.seek(0)
            command = ["kubectl", *options, *arguments]
            with subprocess.Popen(command, stdin=given, stdout=subprocess.PIPE, stderr=errors) as process:
                assert process.stdout
                yield process.stdout
                process.stdout.read()
            if process.returncode:
                errors.seek(0)
                raise JobError(f"kubectl {arguments[0]}: {errors.read().strip()}")

    def object(self, *arguments: str, document: Object | None = None) -> Object:
        answer: Object = json.loads(self(*arguments, "--output=json", document=document))
        return answer


def owned_by(owner: Object) -> list[Object]:
    identity = {name: owner["metadata"][name] for name in ("name", "uid")}
    return [{"apiVersion": owner["apiVersion"], "kind": owner["kind"], **identity}]
