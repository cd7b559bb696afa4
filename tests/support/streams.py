"""Decoupled models, in each style, that count from X[0] for X[1] responses."""

from .models import model, native, tensor, triton

UNLUCKY = 1313

# Parameters: `progress` is a file that gets a byte before each response, and `width` is their size.
# `gate` holds the second response until that file exists. `closed` is a file made at the end.
_COUNT = f"""
def count(first, how_many, options):
    try:
        for value in range(first, first + how_many):
            if value == {UNLUCKY}:
                raise ValueError("an unlucky number")
            while value > first and "gate" in options and not os.path.exists(options["gate"]):
                time.sleep(0.005)
            if "progress" in options:
                with open(options["progress"], "a") as file:
                    file.write(".")
            yield np.full(options.get("width", 1), value, np.int32)
    finally:
        if "closed" in options:
            open(options["closed"], "w").close()
"""
_SEND = """
def execute(self, requests):
    for request in requests:
        first, how_many = pb.get_input_tensor_by_name(request, "X").as_numpy()[[0, -1]].tolist()
        options = json.loads(request.parameters())
        job = (request.get_response_sender(), count(first, how_many, options))
        {launch}

def send(self, sender, values):
    try:
        for value in values:
            if sender.is_cancelled():
                values.close()
            sender.send(pb.InferenceResponse([pb.Tensor("Y", value)]))
    except ValueError as error:
        sender.send(pb.InferenceResponse(error=pb.TritonError(str(error))), flags=1)
    else:
        sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
_SOURCES = {
    "generator": native(
        'for y in count(*inputs["X"][[0, -1]].tolist(), request.parameters): yield {"Y": y}',
        "stream(self, inputs, request)",
    ),
    "thread": triton(_SEND.format(launch="threading.Thread(target=self.send, args=job).start()")),
    "inline": triton(_SEND.format(launch="self.send(*job)")),
}
STYLES = tuple(_SOURCES)


def counter(style, **fields):
    if style != "generator":  # A generator needs no saying.
        fields["model_transaction_policy"] = {"decoupled": True}
    return model([tensor("X")], [tensor("Y")], max_batch_size=0, **fields), _SOURCES[style] + _COUNT


def values(responses, name="Y"):
    return [int(response[name].flat[0]) for response in responses]


#: Sends X as Y, and then a response with the final flag, which has Y too unless X is 0.
FLAGGING = (
    model(model_transaction_policy={"decoupled": True}),
    triton("""
        def execute(self, requests):
            sender, [x] = requests[0].get_response_sender(), requests[0].inputs()
            outputs = [pb.Tensor("Y", x.as_numpy())]
            sender.send(pb.InferenceResponse(outputs))
            sender.send(pb.InferenceResponse(outputs if x.as_numpy().item() else []), flags=1)
    """),
)
