"""A model that streams the numbers below X."""

from .models import native

# It refuses the number in the parameter `fail`, and makes the file `mark` when it ends.
COUNT = native(
    """
    try:
        for n in range(inputs["X"].item()):
            if n == request.parameters.get("fail"):
                raise batchline.InvalidRequest("too far")
            yield {"Y": [[n]]}
    finally:
        if mark := request.parameters.get("mark"):
            pathlib.Path(mark).touch()
    """,
    "stream(self, inputs, request)",
)
