"""Modal and Daytona, as stand-ins that run their sandboxes on this machine."""

import os
import sys

from support.machine import ROOT, need
from support.sites import Site
from support.stand_ins.cloud import CREDENTIAL, FOLDER_VARIABLE, Cloud


class CloudSite(Site):
    name: str
    secret_variable: str
    address_variable: str

    def start(self):
        need("bwrap")
        self.cloud = Cloud(self.folder)
        self.stack.callback(self.clear)
        self.pool = {"backends": [self.name]}
        self.terminal = {"backend": self.name}
        self.env = {
            "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")]),
            FOLDER_VARIABLE: str(self.folder),
            self.secret_variable: CREDENTIAL,
            # Should a call ever miss the stand-in, it fails without leaving the process.
            self.address_variable: "nowhere:",
        }

    def command(self, state_folder):
        return [sys.executable, "-m", "support.stand_ins", self.name]

    def environments(self, fleet):
        return [box.request["labels"]["hermes-tasks.environment"] for box in self._running()]

    def workspaces(self, fleet):
        return [name.rpartition("-")[2] for name in self.cloud.volumes()]

    def clear(self):
        self.cloud.clear()

    def _running(self):
        return self.cloud.boxes()


class Modal(CloudSite):
    name, secret_variable, address_variable = "modal", "MODAL_TOKEN_SECRET", "MODAL_SERVER_URL"

    def _running(self):
        return [box for box in self.cloud.boxes() if not box.first_has_ended]


class Daytona(CloudSite):
    name, secret_variable, address_variable = "daytona", "DAYTONA_API_KEY", "DAYTONA_V2_API_URL"
