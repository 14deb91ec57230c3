"""The user's own settings, copied into the private home without their logins."""

import os

from capwrap.authority.hints import TYPE_CHECKING, Mapping, Sequence
from capwrap.authority.resources import nearest
from capwrap.profile.task import Task
from capwrap.sandbox.layout import BIND, Plan
from capwrap.sandbox.sandbox import Namespace

if TYPE_CHECKING:
    from capwrap.brokers.net.credentials import Secret


def furnish(
    task: Task, plan: Plan, namespace: Namespace, secrets: "Sequence[Secret]", more: Mapping[str, str]
) -> None:
    services, home, files = task.services, task.host.home, {**task.services.home_files, **more}
    if not (services.home_entries or files) or home not in plan.mounts:
        return
    from capwrap.profile.settings import copy_settings, write_file

    # Where a grant shows the real file, no copy is made.
    granted = {mount.path for mount in plan.mounts.values() if mount.kind == BIND}
    entries = [entry for entry in services.home_entries if not nearest(f"{home}/{entry.file}", granted)]
    placeholders = {secret.name: secret.credential.placeholder for secret in secrets}
    folder = namespace.private_place(home)
    try:
        copy_settings(
            entries, home, folder, placeholders, [os.fsdecode(e) for each in secrets for e in each.echoes]
        )
        for path, text in files.items():
            if not nearest(f"{home}/{path}", granted):
                write_file(folder, path, text)
    finally:
        os.close(folder)
