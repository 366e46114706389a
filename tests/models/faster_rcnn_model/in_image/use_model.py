"""use_model.py MODEL IMAGE: prints an image's detections, with nothing of trainshed."""

import json
import sys

import tensorflow as tf

sys.modules["trainshed"] = sys.modules["trainshed_models"] = None
image = tf.io.decode_image(tf.io.read_file(sys.argv[2]), 3)
model = tf.saved_model.load(sys.argv[1])
found = model.signatures["serving_default"](image=image)
assert tf.reduce_all(model(image)["scores"] == found["scores"])
found["category_names"] = tf.strings.unicode_decode(found["category_names"][:1], "UTF-8")[0]
print("found", json.dumps({name: each.numpy().tolist() for name, each in found.items()}))
