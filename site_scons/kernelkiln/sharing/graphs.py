"""The graph of actions for each way of sharing."""

import os
import shutil

from kernelkiln.model.action import Graph, Run
from kernelkiln.model.assignment import Assignment, Way, member_object
from kernelkiln.sharing.alone import alone_graph, whole_graph
from kernelkiln.sharing.reuse.shelf import Shelf


def graph_of(assignment: Assignment, run: Run, shelf: Shelf) -> Graph:
    """A worker starts once a job, so it imports only the way that it takes."""
    for position in range(len(assignment.sources)):
        folder = os.path.dirname(member_object(assignment.scratch, position))
        # What a failed command left there could be taken for an early output of its fallback.
        shutil.rmtree(folder, ignore_errors=True)
        os.mkdir(folder)
    if assignment.way is Way.FUSED:
        from kernelkiln.sharing.fused import fused_graph

        return fused_graph(assignment, run, shelf)
    if assignment.way is Way.FORKED:
        from kernelkiln.sharing.forked import forked_graph

        return forked_graph(assignment, run, shelf)
    if assignment.way is Way.HOST:
        from kernelkiln.sharing.host import host_graph

        return host_graph(assignment, shelf)
    if assignment.way is Way.OFFLOADING:
        from kernelkiln.sharing.host import offloading_graph

        return offloading_graph(assignment)
    return alone_graph(assignment, run, shelf) if assignment.way is Way.ALONE else whole_graph(assignment)
