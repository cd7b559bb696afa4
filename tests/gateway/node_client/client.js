// Calls the model `m` in each way that gRPC has, and prints what came back as JSON.
// Usage: node client.js HOST:PORT DESCRIPTOR_SET
const fs = require("node:fs");
const grpc = require("@grpc/grpc-js");
const loader = require("@grpc/proto-loader");

const [address, descriptors] = process.argv.slice(2);
const definition = loader.loadFileDescriptorSetFromBuffer(fs.readFileSync(descriptors));
const Service = grpc.loadPackageDefinition(definition).inference.GRPCInferenceService;

const connect = (options) =>
  new Service(address, grpc.credentials.createInsecure(), {
    "grpc.max_receive_message_length": -1,
    ...options,
  });

const request = (value, length = 1, model = "m") => ({
  model_name: model,
  inputs: [{ name: "X", datatype: "INT32", shape: [1, length] }],
  raw_input_contents: [Buffer.from(new Int32Array(length).fill(value).buffer)],
});

const lastValue = ({ raw_output_contents: [y] }) => y.readInt32LE(y.length - 4);

const infer = (client, message) =>
  new Promise((resolve) =>
    client.ModelInfer(message, (error, response) =>
      resolve(error ? [error.code, error.details] : lastValue(response)),
    ),
  );

async function main() {
  const plain = connect({});
  const gzip = connect({ "grpc.default_compression_algorithm": 2 });
  const found = {
    crowd: await Promise.all(Array.from({ length: 200 }, (_, n) => infer(plain, request(n)))),
    large: await infer(plain, request(3, 2 ** 20)),
    gzip: await infer(gzip, request(4, 2 ** 16)),
    error: await infer(plain, request(1, 1, "é")),
    stream: [],
  };
  const stream = plain.ModelStreamInfer();
  [5, 6, 7].forEach((value) => stream.write(request(value)));
  stream.end();
  for await (const reply of stream) found.stream.push(lastValue(reply.infer_response));
  console.log(JSON.stringify(found));
  plain.close();
  gzip.close();
}

main();
