"""The graph of actions for each way of sharing."""

import os

from kernelkiln.model.action import Action, Graph, Load, Run
from kernelkiln.model.assignment import Assignment, Way, member_object
from kernelkiln.sharing.alone import alone_graph, whole_graph


def graph_of(assignment: Assignment, run: Run) -> Graph:
    """A worker starts once a job, so it imports only the way that it takes."""
    for position in range(len(assignment.sources)):
        os.makedirs(os.path.dirname(member_object(assignment.scratch, position)), exist_ok=True)
    if assignment.way is Way.FUSED:
        from kernelkiln.sharing.fused import fused_graph

        return fused_graph(assignment, run)
    if assignment.way is Way.FORKED:
        from kernelkiln.sharing.forked import forked_graph

        return forked_graph(assignment, run)
    if assignment.way is Way.VERBATIM:
        return Graph([Action(assignment.command, demand=Load.PARSING)], [])
    return alone_graph(assignment, run) if assignment.way is Way.ALONE else whole_graph(assignment, run)
