"""A model that reports how it was run, and misbehaves when its input says so."""

from .models import model, native, tensor

RAISE, REFUSE, CRASH, SEGFAULT, HANG = -1, -2, -3, -4, -5

# INFO is, for each row: the process, the number of the call, its rows, and the version.
# With the parameter `gate`, the call makes <gate>.entered and waits until <gate> exists.
# With `watch` too, a cancellation ends the wait and makes <gate>.cancelled.
# With the parameter `log`, it appends the request's id to that file.
SOURCE = native(
    f"""
    self.calls = getattr(self, "calls", 0) + 1
    for request in requests:
        if log := request.parameters.get("log"):
            with open(log, "a") as file:
                print(request.id, file=file)
        if gate := request.parameters.get("gate"):
            pathlib.Path(own := gate + str(os.getpid())).write_text(str(os.getpid()))
            os.replace(own, gate + ".entered")
            while not os.path.exists(gate):
                if request.parameters.get("watch") and request.cancelled:
                    pathlib.Path(gate + ".cancelled").touch()
                    break
                time.sleep(0.005)
    x = inputs["X"]
    if (x == {CRASH}).any():
        os._exit(7)
    if (x == {SEGFAULT}).any():
        __import__("ctypes").string_at(0)
    while (x == {HANG}).any():
        __import__("ctypes").PyDLL(None).sleep(1000)  # With the GIL.
    if (x == {RAISE}).any():
        raise ZeroDivisionError("the probe blew up")
    if (x == {REFUSE}).any():
        raise batchline.InvalidRequest("the probe says no")
    info = [os.getpid(), self.calls, len(x), int(self.directory.name)]
    return {{"Y": x * 2, "INFO": np.array([info] * len(x), np.int32)}}
    """
)
INFO = tensor("INFO", [4])
PID, CALL, ROWS, VERSION = range(4)


def probe(versions=(1,), **fields):
    return model(**{"outputs": ["Y", INFO]} | fields), SOURCE, versions


def info(response, column):
    return int(response["INFO"][0, column])


def block(client, gate, name, **options):
    """Occupy the model's instance until the gate opens."""
    job = client.submit(name, {"X": [[0]]}, parameters=gate.parameters, **options)
    gate.entered()
    return job


class CallLog:
    """The ids of the requests that the probe ran, in order."""

    def __init__(self, path):
        self._path = path
        self.parameters = {"log": str(path)}

    def ids(self):
        return self._path.read_text().split() if self._path.exists() else []
