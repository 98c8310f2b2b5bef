"""`paceline rekey`."""

import os
from typing import Annotated

from paceline.cli.options import Value, option, with_settings
from paceline.errors import PacelineError
from paceline.settings import Settings

_OLD_KEY = "PACELINE_OLD_API_KEY"


@with_settings("api_key", "data_dir")
def rekey(
    old_key: Annotated[
        Value, option("KEY", f"The key that they are behind. Also {_OLD_KEY}.", "--old-key")
    ] = None,
    unowned: Annotated[
        bool, option(None, "Move those that record no owner, as in version 1.", "--unowned")
    ] = False,
    no_key: Annotated[bool, option(None, "Give them to servers with no key.", "--no-key")] = False,
    *,
    settings: Settings,
) -> None:
    """Put a server's stored files and batches behind another key, that of --api-key.

    With neither --old-key nor --unowned, this moves what servers with no key have stored.
    """
    from paceline.constraints import checked
    from paceline.jobs.keys import KeyStore, unowned_store
    from paceline.setting_types import Text

    old_key = os.environ.get(_OLD_KEY) if old_key is None else old_key
    if old_key is not None:
        old_key = checked(f"--old-key or {_OLD_KEY}", Text, old_key)
    if old_key and unowned:
        raise PacelineError("give either --old-key or --unowned")
    if no_key == bool(settings.api_key):  # a key that was forgotten must not open the files to all
        raise PacelineError("give either a new key (--api-key or PACELINE_API_KEY) or --no-key")
    if not unowned and old_key == settings.api_key:
        raise PacelineError("the old key and the new one are the same")
    old = unowned_store(settings.data_dir) if unowned else KeyStore(settings.data_dir, old_key)
    if old.is_empty():
        raise PacelineError("nothing is stored there; check the old key and --data-dir")
    files, batches = KeyStore(settings.data_dir, settings.api_key).take_from(old)
    print(f"Moved. Files: {files:,}. Batches: {batches:,}.")
