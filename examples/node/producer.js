// Calls the starter repository's ensemble in each of the three ways: node producer.js URL
import { Model, tensor } from "./batchline.js";

const classify = new Model(process.argv[2], "classify");
const scores = (...values) => ({ SCORES: tensor("FP32", [1, values.length], values) });
const show = (how, { error, outputs }) =>
  console.log(how, error?.join(": ") ?? `${outputs.CLASS.values}`);

show("inbox", await classify.infer(scores(1, 5, 2)));
show("mistake", await classify.infer({ SCORES: tensor("INT32", [1, 1], [7]) }));

// A job's id must be new: one that has been used keeps its first response.
const run = Date.now();
await classify.submit(`job@${run}`, scores(0, 1, 9));
show("job", await classify.result(`job@${run}`));

await classify.submit(`first@${run}`, scores(8, 1), "classes");
await classify.submit(`second@${run}`, scores(1, 2, 3, 4), "classes");
classify.close();
