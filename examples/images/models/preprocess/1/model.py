import io

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

import batchline

# Left to itself Pillow tries every format it knows, and runs Ghostscript for one of them.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")

# From the config.json that comes with the weights.
SIZE, CROP_FRACTION = 224, 0.95
MEAN = np.array([0.485, 0.456, 0.406], np.float32)
DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)


class Preprocess(batchline.Model):
    def predict(self, inputs, requests):
        # An exception in the list fails its own request, and the others are decoded only once.
        results = []
        for request in requests:
            try:
                files = inputs["IMAGE"][request.rows, 0]
                results.append({"PIXELS": np.stack([as_pixels(decode(data)) for data in files])})
            except batchline.InvalidRequest as error:
                results.append(error)
        return results


def decode(data):
    """An upright RGB image, white where the file is transparent."""
    try:
        image = ImageOps.exif_transpose(Image.open(io.BytesIO(data), formats=FORMATS))
    except UnidentifiedImageError:
        raise batchline.InvalidRequest(
            f"input 'IMAGE' is not an image in one of these formats: {', '.join(FORMATS)}"
        ) from None
    except Exception as error:  # Damaged files raise many kinds, TypeError among them.
        raise batchline.InvalidRequest(f"input 'IMAGE' cannot be decoded: {error}") from None
    if image.mode.startswith("I;16"):  # `convert` would clip 16-bit grey instead of scaling it.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def as_pixels(image):
    """The central square, scaled and normalised, with the channels first."""
    side = min(image.size) * CROP_FRACTION
    left, top = (image.width - side) / 2, (image.height - side) / 2
    square = image.resize(
        (SIZE, SIZE), Image.Resampling.BICUBIC, box=(left, top, left + side, top + side)
    )
    return ((np.asarray(square, np.float32) / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)
