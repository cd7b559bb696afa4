// Batchline's wire format, version 1, as docs/wire-format.md describes it.
import { createHash, randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { decode, encode } from "@msgpack/msgpack";
import { Redis } from "ioredis";

// Typed arrays have the machine's byte order, which is the wire's on x86 and Arm.
const ARRAYS = {
  BOOL: Uint8Array,
  UINT8: Uint8Array,
  UINT16: Uint16Array,
  UINT32: Uint32Array,
  UINT64: BigUint64Array,
  INT8: Int8Array,
  INT16: Int16Array,
  INT32: Int32Array,
  INT64: BigInt64Array,
  FP32: Float32Array,
  FP64: Float64Array,
};

// A response counts towards its model's queue limit until it is deleted and taken off the load.
// KEYS: the stream, the load. ARGV: the group, the entry, the size of its response.
const ACKNOWLEDGE = `
if redis.call('XACK', KEYS[1], ARGV[1], ARGV[2]) == 0 then return end
for _, flat in ipairs(redis.call('XINFO', 'GROUPS', KEYS[1])) do
  local group = {}
  for i = 1, #flat, 2 do group[flat[i]] = flat[i + 1] end
  local unread = redis.call('XRANGE', KEYS[1], '(' .. group['last-delivered-id'], ARGV[2], 'COUNT', 1)
  if unread[1] or redis.call('XPENDING', KEYS[1], group.name, ARGV[2], ARGV[2], 1)[1] then return end
end
if redis.call('XDEL', KEYS[1], ARGV[2]) == 0 then return end
if redis.call('HINCRBY', KEYS[2], 'requests', -1) > 0 then
  redis.call('HINCRBY', KEYS[2], 'bytes', '-' .. ARGV[3])
else
  redis.call('DEL', KEYS[2])
end`;

/** `values` is flat. BYTES elements are strings or buffers, and 64-bit integers are BigInts. */
export function tensor(datatype, shape, values) {
  if (datatype !== "BYTES") {
    return [datatype, shape, new Uint8Array(ARRAYS[datatype].from(values).buffer)];
  }
  const parts = values.flatMap((value) => {
    const bytes = Buffer.from(value);
    return [new Uint8Array(Uint32Array.of(bytes.length).buffer), bytes];
  });
  return [datatype, shape, Buffer.concat(parts)];
}

function fromTensor([datatype, shape, data]) {
  if (datatype !== "BYTES") {
    // A copy, since the data need not be aligned within its message.
    return { shape, values: [...new ARRAYS[datatype](new Uint8Array(data).buffer)] };
  }
  const [bytes, values] = [Buffer.from(data), []];
  for (let at = 0; at < bytes.length; at += 4 + values.at(-1).length) {
    values.push(bytes.subarray(at + 4, at + 4 + bytes.readUInt32LE(at)));
  }
  return { shape, values };
}

/** A failure has `error`, which is a code and a message. */
function readResponse(payload) {
  const { id, final, error, outputs = {} } = decode(payload);
  const tensors = Object.entries(outputs).map(([name, parts]) => [name, fromTensor(parts)]);
  return { id, final, error, outputs: Object.fromEntries(tensors) };
}

const jobKey = (id) => createHash("sha256").update(id).digest("hex").slice(0, 32);

/** One model, over one connection. `infer` and `consume` block it, so make one for each task. */
export class Model {
  constructor(url, name) {
    const { protocol, pathname, searchParams } = new URL(url);
    this.tag = `{${searchParams.get("namespace") ?? "batchline"}:${name}:0}`;
    const server = protocol === "unix:" ? decodeURIComponent(pathname) : url.split("?")[0];
    this.redis = new Redis(server, { protocol: 2 });
  }

  /** Sends a request, and waits for its response in an inbox. */
  async infer(inputs, timeout = 30) {
    const key = randomUUID();
    const inbox = `${this.tag}:inbox:${key}`;
    await this.#send({ key, reply: `inbox:${key}`, inputs, timeout });
    const found = await this.redis.xreadBuffer("BLOCK", timeout * 1000, "STREAMS", inbox, "0-0");
    if (!found) throw new Error(`no answer within ${timeout} s`);
    await this.redis.del(inbox);
    const [[, [[, [, payload]]]]] = found;
    return readResponse(payload);
  }

  /** Stores a job. With `replyTo`, its response goes to that stream, for `consume`. */
  async submit(id, inputs, replyTo) {
    await this.#send({ key: jobKey(id), reply: replyTo ? `stream:${replyTo}` : "job", id, inputs });
  }

  /** Waits for a job's response. Any process can, for as long as the job is kept. */
  async result(id, timeout = 30) {
    for (const due = Date.now() + timeout * 1000; Date.now() < due; await sleep(20)) {
      const payload = await this.redis.hgetBuffer(`${this.tag}:job:${jobKey(id)}`, "0");
      if (payload) return readResponse(payload);
    }
    throw new Error(`no result within ${timeout} s`);
  }

  /** Yields a stream's responses until none has come for `idle` seconds. Call `ack` on each. */
  async *consume(replyTo, group, consumer, idle = 5) {
    const stream = `${this.tag}:stream:${replyTo}`;
    await this.redis.xgroup("CREATE", stream, group, "0", "MKSTREAM").catch((error) => {
      if (!error.message.startsWith("BUSYGROUP")) throw error;
    });
    // First what this consumer took and did not acknowledge before, and then what is new.
    for (let from = "0"; ;) {
      const found = await this.redis.xreadgroupBuffer(
        ...["GROUP", group, consumer, "COUNT", 1, "BLOCK", idle * 1000, "STREAMS", stream, from],
      );
      if (!found) return;
      const [[, [entry]]] = found;
      from = entry && from !== ">" ? entry[0] : ">";
      if (!entry) continue;
      const [id, [, payload]] = entry;
      const ack = () =>
        this.redis.eval(ACKNOWLEDGE, 2, stream, `${this.tag}:load`, group, id, payload.length);
      yield { ...readResponse(payload), ack };
    }
  }

  close() {
    this.redis.disconnect();
  }

  async #send(request) {
    await this.redis.xadd(
      `${this.tag}:queue`,
      "*",
      "request",
      Buffer.from(encode({ v: 1, ...request })),
    );
  }
}
