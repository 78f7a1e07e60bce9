// What a program finds in its engine: `api`, `ApiError` and `console`. Its value gives two functions by name. `hear`
// takes the worker's messages: first the program, then the reply to each call, and an empty one when no job is left.
// `track` is the listener of rejections.py.
(() => {
  "use strict";
  const { __send: write, __exhausted: exhausted, String } = globalThis;
  // The engine keeps a long concatenation as a rope, which the binding does not take for a string.
  const send = (kind, text) => write(kind, String(text));
  delete globalThis.__send;
  delete globalThis.__exhausted;
  const { parse, stringify } = JSON;
  const evaluate = eval;

  // The engine has one name for every script, so the program's frames are told from these by their lines.
  const PADDING = 1000;
  const lineOf = new WeakMap();
  Error.prepareStackTrace = (error, frames) => {
    const { name, message } = error;
    const isMemory =
      message === "out of memory" || message === "out of memory in regexp execution" || message === "string too long";
    if (isMemory && name === "InternalError") exhausted();
    const own = frames.filter((it) => it.getLineNumber() > PADDING);
    if (own.length > 1 && own[0].getFunctionName() === error.constructor?.name) own.shift();
    if (own.length) lineOf.set(error, own[0].getLineNumber() - PADDING);
    return own.map((it) => `    at ${it.getFunctionName() || "program"} (line ${it.getLineNumber() - PADDING})\n`).join("");
  };
  for (const name of ["prepareStackTrace", "stackTraceLimit"]) {
    const value = Error[name];
    Object.defineProperty(Error, name, { get: () => value, set() {}, configurable: false });
  }

  // What JSON would silently turn into `{}`, or refuse.
  function plain(_, value) {
    if (typeof value === "bigint") return String(value);
    if (typeof value !== "object") return value;
    if (value instanceof Promise) throw new TypeError("A promise is not JSON. Await it first.");
    if (value instanceof Map && ![...value.keys()].some((it) => it instanceof Object)) return Object.fromEntries(value);
    if (value instanceof Map || value instanceof Set || value instanceof Iterator) return [...value];
    if (value instanceof RegExp) return String(value);
    return value instanceof Error ? { ...value, name: value.name, message: value.message } : value;
  }

  function toJson(value) {
    const converted = new Map(); // each once, or a cycle through one would never be seen
    return stringify(value, (key, item) => {
      if (typeof item !== "object") return plain(key, item);
      const result = converted.get(item) ?? plain(key, item);
      if (result !== item) converted.set(item, result);
      return result;
    });
  }

  function shown(value) {
    try {
      if (value instanceof Error) return `${value.name}: ${value.message}`;
      if (typeof value !== "object" || value instanceof RegExp) return String(value);
      const above = [];
      return stringify(value, function (key, item) {
        if (typeof item === "number" && !Number.isFinite(item)) return String(item);
        if (item instanceof Promise || item instanceof Iterator) return String(item);
        while (above.length && above.at(-1).holder !== this) above.pop();
        if (above.some((it) => it.item === item)) return "[Circular]";
        const holder = plain(key, item);
        if (typeof holder === "object") above.push({ item, holder });
        return holder;
      });
    } catch {
      return Object.prototype.toString.call(value);
    }
  }

  let logRoom;
  function log(...values) {
    if (logRoom < 0) return;
    if (typeof values[0] === "string") {
      values[0] = values[0].replace(/%[sdifoOj]/g, (mark) => (values.length > 1 ? shown(values.splice(1, 1)[0]) : mark));
    }
    const text = `${values.map(shown).join(" ").slice(0, logRoom)}\n`;
    logRoom -= text.length;
    send("log", stringify(text));
  }
  const printers = ["log", "info", "warn", "error", "debug", "dir", "table", "trace", "group", "groupCollapsed", "count"];
  globalThis.console = {
    ...Object.fromEntries(printers.map((name) => [name, log])),
    ...Object.fromEntries(["groupEnd", "countReset", "clear", "time", "timeLog", "timeEnd"].map((name) => [name, () => {}])),
    assert: (holds, ...values) => void (holds || log("Assertion failed", ...values)),
  };

  class ApiError extends Error {}
  ApiError.prototype.name = "ApiError";
  globalThis.ApiError = ApiError;

  const waiting = new Map();
  let calls = 0;
  let limits;
  let returned;
  function call(tool, parameters) {
    const error = new ApiError(); // now, while the caller's line is known
    return new Promise((resolve, reject) => {
      const text = toJson(parameters ?? {}) ?? "null";
      if (returned !== undefined) return;
      if (text.length > limits.argument_chars) {
        const message = "The arguments are over the limit of 16 MiB.";
        throw Object.assign(error, { message, details: { error: "failed", code: "limit_exceeded", tool, message } });
      }
      waiting.set(++calls, { resolve, reject, error });
      send("call", `${calls} ${stringify(tool.slice(0, 300))} ${text}`);
    });
  }

  function settle({ id, value, details }) {
    const { resolve, reject, error } = waiting.get(id);
    waiting.delete(id);
    if (details) reject(Object.assign(error, { message: details.message, details }));
    else resolve(value);
  }

  // Any name can be called, and the gate says whether there is such a tool. These are what the language itself asks for.
  const isTool = (name) => typeof name === "string" && !["then", "toJSON", "toString", "valueOf"].includes(name);
  function apiWith(names) {
    const member = (first) =>
      new Proxy((parameters) => call(first, parameters), {
        get: (target, name) => (isTool(name) ? (parameters) => call(`${first}.${name}`, parameters) : target[name]),
      });
    return new Proxy(Object.fromEntries(names.map((name) => [name, true])), {
      get: (target, name) => (isTool(name) ? member(name) : target[name]),
    });
  }

  function described(thrown) {
    let facts = { message: shown(thrown) };
    try {
      if (thrown instanceof Error) facts = { name: String(thrown.name), message: String(thrown.message) };
    } catch {}
    return { name: facts.name?.slice(0, 100), message: facts.message.slice(0, 10000), line: lineOf.get(thrown) };
  }

  const unhandled = new Map();
  function track(promise, reason, isHandled) {
    if (isHandled) unhandled.delete(promise);
    else unhandled.set(promise, reason);
  }

  function reportUnhandled() {
    const reasons = [...new Set(unhandled.values())];
    if (reasons.length) send("unhandled", stringify({ count: reasons.length, ...described(reasons[0]) }));
  }

  function fail(kind, thrown, known) {
    reportUnhandled();
    send("failed", stringify({ error: kind, ...described(thrown), ...known }));
  }

  async function start(order) {
    limits = order;
    logRoom = order.log_bytes;
    globalThis.api = apiWith(order.names);
    let main;
    try {
      main = evaluate(`${"\n".repeat(PADDING)}(async () => {"use strict";${order.code}\n})`);
    } catch (error) {
      return fail("syntax_error", error, order.refusal);
    }
    try {
      const value = await main();
      let text;
      try {
        text = toJson(value) ?? "null";
      } catch (error) {
        return fail("program_error", error, { message: `What the program returned is not JSON: ${shown(error)}` });
      }
      returned = text.slice(0, order.result_chars + 1); // jobs that are due still run, and start no call
    } catch (thrown) {
      fail("program_error", thrown);
    }
  }

  function hear(text) {
    if (text) return void (limits ? settle : start)(parse(text));
    if (returned !== undefined || !waiting.size) reportUnhandled();
    if (returned !== undefined) send("returned", returned);
  }

  return (name) => ({ hear, track })[name];
})();
