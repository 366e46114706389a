"""The two ways to start a run's hosts, which have the same methods, and the choice of one."""

import sys

from ..terminal import say
from .containers import Container, Containers, NoEngine
from .processes import LocalProcess, Processes

Engine = Containers | Processes
Running = Container | LocalProcess
"""A host, or the checkpoints' agent."""


def choose_engine(name: str) -> Engine:
    if name == "processes":
        return Processes()
    try:
        return Containers()
    except NoEngine as error:
        if name == "docker":
            raise
        python = f"with {sys.executable} and not the image"
        say(f"{error.problem}, so the hosts run as local processes, {python}.")
        return Processes()
