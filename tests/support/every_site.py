from support.apptainer_site import Apptainer
from support.cloud_site import Daytona, Modal
from support.docker_site import Docker
from support.sandbox_sites import Bubblewrap, Landlock, OldLandlock
from support.sites import Confined, Site
from support.ssh_site import Ssh

SITES = {
    "docker": Docker,
    "ssh": Ssh,
    "apptainer": Apptainer,
    "confined": Confined,
    "modal": Modal,
    "daytona": Daytona,
    "bubblewrap": Bubblewrap,
    "landlock": Landlock,
    "local": Site,
}
OTHER_SITES = {"old-landlock": OldLandlock}
"""The sites on which the tool suite does not run."""
FEW_SITES = ("local", "bubblewrap", "docker")
"""Those for a test that is marked `few_sites`: the plain machine, the default sandbox and a container."""
