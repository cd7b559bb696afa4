// Reads what producer.js sent to the stream `classes`: node consumer.js URL [GROUP] [IDLE_SECONDS]
import { hostname } from "node:os";
import { Model } from "./batchline.js";

const [url, group = "printers", idle = 5] = process.argv.slice(2);
const classify = new Model(url, "classify");
for await (const { id, error, outputs, ack } of classify.consume(
  "classes",
  group,
  hostname(),
  idle,
)) {
  console.log(id, error?.join(": ") ?? `${outputs.CLASS.values}`);
  await ack();
}
classify.close();
