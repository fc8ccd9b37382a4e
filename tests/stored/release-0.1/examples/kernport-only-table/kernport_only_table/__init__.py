"""Goes before the ROCm backend's tables, for the kernels that its own names."""

from pathlib import Path

import kernport

TABLE = kernport.tuning.load_table(Path(__file__).parent / "table.yaml")


@kernport.hookimpl
def kernport_backend() -> kernport.Backend:
    return kernport.Backend(name="only_table", api_version=1, extends="rocm")


@kernport.hookimpl
def kernport_tuning_table(profile: kernport.DeviceProfile) -> dict[str, list[kernport.Config]]:
    return TABLE if profile.arch == "gfx942" else {}
