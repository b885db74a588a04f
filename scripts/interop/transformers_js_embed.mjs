// Prints the vectors that transformers.js gives. Arguments: FOLDER TEXT...
import { createRequire } from "node:module";
import path from "node:path";

const require = createRequire(path.join(process.env.ORTQ_INTEROP, "node", "package.json"));
const { env, pipeline } = require("@huggingface/transformers");
const [folder, ...texts] = process.argv.slice(2);

env.allowRemoteModels = false;
const embed = await pipeline("feature-extraction", folder, { session_options: { intraOpNumThreads: 1 } });
console.log(JSON.stringify((await embed(texts, { pooling: "mean" })).tolist()));
