// node serve.mjs model.onnx '[[1, 2, 3], [4]]' prints the model's output y for that batch of ids.
import { readFileSync } from "node:fs";
import * as ort from "onnxruntime-web";

const [path, json] = process.argv.slice(2);
const batch = JSON.parse(json);
const int64 = (numbers) => new ort.Tensor("int64", BigInt64Array.from(numbers, BigInt), [numbers.length]);

ort.env.wasm.numThreads = 1;
const session = await ort.InferenceSession.create(readFileSync(path));
const { y } = await session.run({ x: int64(batch.flat()), x_lengths: int64(batch.map((s) => s.length)) });
console.log(y.data.join(" "));
