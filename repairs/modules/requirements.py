"""The two names of ``pkg_resources`` that ``chainer.testing`` uses."""

from importlib import metadata


class ResolutionError(Exception):
    """A requirement is not met."""


class WorkingSet:
    def require(self, *requirements: str) -> None:
        from packaging.requirements import Requirement

        for requirement in map(Requirement, requirements):
            try:
                version = metadata.version(requirement.name)
            except metadata.PackageNotFoundError as error:
                raise ResolutionError(requirement) from error
            if not requirement.specifier.contains(version, prereleases=True):
                raise ResolutionError(requirement)
