"""Nodes that answer a real `Exchange` through the stand-in's variables."""

from functools import partial

from nomad_gpu.cluster.remote import paths
from nomad_gpu.cluster.remote.commands import Action, Command
from nomad_gpu.cluster.remote.messages import RemoteRequest, Reply, Stage
from nomad_gpu.cluster.remote.previews import Outcome
from nomad_gpu.nomad.variables import ROOT, Variables, decoded
from nomad_gpu.workflows.remote.exchange import Exchange
from support.stand_in import NomadStandIn


class AnsweringNodes:
    """One of them answers at each look. Each has a list of plans, and repeats the last.

    A node's ticket expires as often as its id is in `expired`.
    """

    def __init__(self, plans, expired=()):
        self.plans, self.expired, self.ran, self.most_at_once = plans, list(expired), [], 0
        self.nomad = NomadStandIn()
        self._variables, self._answered = Variables(self.nomad.http), {}
        self.exchange = Exchange(self._variables, Command(Action.DRAIN, ("0",)), "0" * 16, print)
        self.nomad.serve("GET /v1/vars", self._answer_one_and_list)

    def _answer_one_and_list(self, listing):
        unanswered = {}
        for path in self.nomad.variables.by_path:
            if path.startswith(ROOT + paths.REQUESTS):
                node_id, exchange = path.split("/")[-2:]
                request = decoded(self._variables.read(path.removeprefix(ROOT)), RemoteRequest)
                if request.serial != self._answered.get(node_id):
                    unanswered[node_id] = request
        to_run = sum(each.ticket is not None for each in unanswered.values())
        self.most_at_once = max(self.most_at_once, to_run)
        node_id = min(unanswered)
        self._answered[node_id] = unanswered[node_id].serial
        reply = self._reply(node_id, unanswered[node_id])
        self._variables.write(paths.reply(exchange, node_id), reply)
        return self.nomad.variables.listed(listing)

    def _reply(self, node_id, request):
        reply = partial(Reply, request.format, request.serial)
        if request.ticket is None:
            plans = self.plans[node_id]
            plan = plans.pop(0) if len(plans) > 1 else plans[0]
            return reply(Stage.PLANNED, preview=plan, ticket="1" * 16)
        if node_id in self.expired:
            self.expired.remove(node_id)
            return reply(Stage.EXPIRED)
        self.ran.append(node_id)
        return reply(Stage.DONE, outcome=Outcome(True))
