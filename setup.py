"""Build chainer-mgpu with a repaired Chainer and ChainerCV inside. Metadata: pyproject.toml."""

import sys
from pathlib import Path

from setuptools import Command, setup
from setuptools.command.build import build
from setuptools.errors import SetupError

sys.path.insert(0, str(Path(__file__).resolve().parent))  # a build leaves it off the path

from repairs.sdists import BuildError
from repairs.stack import write_stack


class BuildStack(Command):
    description = "download and repair Chainer and ChainerCV"
    editable_mode = False  # set by setuptools

    def initialize_options(self) -> None:
        self.outputs: list[Path] = []

    def finalize_options(self) -> None:
        pass

    def run(self) -> None:
        # An editable wheel takes nothing from the build folder, so write into the wheel itself.
        if self.editable_mode:
            target = self.get_finalized_command("install").install_lib
        else:
            target = self.get_finalized_command("build").build_lib
        try:
            self.outputs = write_stack(Path(target))
        except BuildError as error:
            raise SetupError(str(error)) from None

    def get_outputs(self) -> list[str]:
        return [str(path) for path in self.outputs]


class Build(build):
    sub_commands = [*build.sub_commands, ("build_stack", None)]  # noqa: RUF012


setup(cmdclass={"build": Build, "build_stack": BuildStack})
