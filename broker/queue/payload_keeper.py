"""Tells producers which payload store to use, and deletes the objects that no job needs."""

import contextlib
import functools
import logging
import threading
from collections.abc import Collection, Iterable, Mapping

import redis

from ...core.config import ModelConfig
from ...core.errors import ConfigError
from ...core.stored import PayloadStore, is_object_id
from ...storage.folders import make_folder
from ...storage.payloads import open_store
from ...storage.store import ObjectMissing, Store, StoreAway, StoreDenied, StoreError
from ...storage.transfers import Transfers
from ..connection.client import RedisClient
from ..fleet.membership import Fleet
from ..fleet.payload_stores import StoreRoster, publish_offer, register_store, registered_stores
from ..fleet.registry import Catalog, unregistered_models
from .object_ledger import find_unneeded, forget_objects, has_objects

log = logging.getLogger(__name__)

#: How many objects one call of the sweep script looks at.
_PAGE = 256
#: The object that `open` writes and deletes, to test the store.
_PROBE = "probe"


class PayloadKeeper:
    """Owns a role's sweeps of payload stores. They run on a thread of their own, so that a store
    which does not answer holds up nothing else.
    """

    def __init__(self, broker: RedisClient, given: PayloadStore | None = None) -> None:
        self._broker = broker
        #: The namespace's folder in the store that this role was `given`, if it was given one.
        self.own = given and given._replace(url=f"{given.url}/{broker.address.namespace}")
        self._transfers = Transfers()
        self._stores = StoreRoster(broker)
        self._sweeper: threading.Thread | None = None

    def open(self) -> None:
        """Test the role's own store. Raises `ConfigError` if the store refuses a write. A store
        that cannot be reached is only logged, since it may come back.
        """
        if self.own is None:
            return
        store, broker = open_store(self.own.url), self._broker
        try:
            # If Redis knows of objects, a missing folder is not made: it may only be unmounted,
            # and with an empty one in its place, their jobs would fail instead of waiting.
            if store.folder and not _any_model_has_objects(broker):
                # The store's own folder follows the umask, since its parent may be as open as /tmp.
                store.folder.parent.mkdir(parents=True, exist_ok=True)
                make_folder(store.folder)
            store.write(_PROBE, b"")
            store.delete(_PROBE)
            _warn_if_missing_is_denied(store)
        except StoreAway as error:
            self._transfers.warn(error)
        except (StoreError, OSError) as error:
            raise ConfigError(f"--payload-store: {error}") from None

    def tend(
        self,
        fleet: Fleet,
        served: Iterable[ModelConfig],
        models: Mapping[str, ModelConfig],
        swept: Collection[str],
    ) -> None:
        """Register the role's store, begin a sweep of the `swept` models, and tell the producers of
        the `served` ones which store to use. Call it after each renewal of the lease.

        `models` has at least the models that are steps of what is `served`.
        """
        stores = registered_stores(self._broker)
        if self.own and self.own.url not in stores:
            register_store(self._broker, self.own.url)
            stores.add(self.own.url)
        if not stores:
            return
        if not (self._sweeper and self._sweeper.is_alive()):
            sweep = functools.partial(self._sweep, list(swept))
            self._sweeper = threading.Thread(target=sweep, name="sweeper", daemon=True)
            self._sweeper.start()
        for config in served:
            publish_offer(self._broker, fleet, config, models)

    def _sweep(self, models: list[str]) -> None:
        """The models take turns. What fails here is found again by a later sweep."""
        try:
            models += unregistered_models(self._broker)
            while models := [model for model in models if self._sweep_page(model)]:
                pass
        except (redis.RedisError, ConfigError) as error:
            log.debug("cannot sweep the payload store: %s", error)

    def _sweep_page(self, model: str) -> bool:
        """Delete the unneeded among a page of the model's objects. True to go on with the next."""
        keys = self._broker.model_keys(model)
        looked_at, doomed = find_unneeded(self._broker, keys, _PAGE)
        deletions = {
            name: self._transfers.start(functools.partial(self._delete, url, model, name))
            for name, url in doomed
        }
        deleted = []
        for name, deletion in deletions.items():
            try:
                deletion.result()
                deleted.append(name)
            except StoreError as error:
                self._transfers.warn(error)
        if deleted:
            forget_objects(self._broker, keys, deleted)
        return looked_at == _PAGE and len(deleted) == len(doomed)

    def _delete(self, url: str, model: str, name: str) -> None:
        """Any producer can write a record, so one that names something else is just dropped."""
        if is_object_id(name) and url in self._stores:
            open_store(url).delete(f"{model}/{name}")


def _warn_if_missing_is_denied(store: Store) -> None:
    """Reads the deleted probe. S3 says that a key is missing only to those who may list."""
    try:
        with contextlib.suppress(ObjectMissing):
            store.read(_PROBE)
    except StoreDenied:
        log.warning(
            "%s denies reading an object that is not there, so a job whose object is missing "
            "will wait instead of failing; on S3, allow s3:ListBucket as well as s3:GetObject",
            store.url,
        )


def _any_model_has_objects(broker: RedisClient) -> bool:
    models = Catalog(broker).read().keys() | unregistered_models(broker)
    return any(has_objects(broker, model) for model in models)
