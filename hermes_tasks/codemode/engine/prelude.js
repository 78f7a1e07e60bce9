// Sets up the globals that a program sees: `api`, `ApiError` and `console`. program.py evaluates this file first.
//
// The file evaluates to a function that returns two entry points by name. `receive` takes the worker's messages: first
// the program, then the reply to each call, and an empty message whenever the engine has no pending job. `track` is the
// listener for rejections.py.
(() => {
  "use strict";
  const { __send: write, __exhausted: exhausted, String } = globalThis;
  // QuickJS stores a long concatenation as a rope, which the Python binding does not accept as a string.
  const send = (kind, text) => write(kind, String(text));
  delete globalThis.__send;
  delete globalThis.__exhausted;
  const { parse, stringify } = JSON;
  const evaluate = eval;

  // Every script has the same name in QuickJS. The program is therefore preceded by PADDING empty lines, and its stack
  // frames are recognised by their line numbers.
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

  // Convert a value that JSON.stringify would reject, or would silently turn into `{}`.
  function toPlainValue(_, value) {
    if (typeof value === "bigint") return String(value);
    if (typeof value !== "object") return value;
    if (value instanceof Promise) throw new TypeError("A promise is not JSON. Await it first.");
    if (value instanceof Map && ![...value.keys()].some((it) => it instanceof Object)) return Object.fromEntries(value);
    if (value instanceof Map || value instanceof Set || value instanceof Iterator) return [...value];
    if (value instanceof RegExp) return String(value);
    return value instanceof Error ? { ...value, name: value.name, message: value.message } : value;
  }

  function toJson(value) {
    const converted = new Map(); // convert each object only once, or a cycle through it would go undetected
    return stringify(value, (key, item) => {
      if (typeof item !== "object") return toPlainValue(key, item);
      const result = converted.get(item) ?? toPlainValue(key, item);
      if (result !== item) converted.set(item, result);
      return result;
    });
  }

  // Format a value for the log. This never throws.
  function formatValue(value) {
    try {
      if (value instanceof Error) return `${value.name}: ${value.message}`;
      if (typeof value !== "object" || value instanceof RegExp) return String(value);
      const ancestors = [];
      return stringify(value, function (key, item) {
        if (typeof item === "number" && !Number.isFinite(item)) return String(item);
        if (item instanceof Promise || item instanceof Iterator) return String(item);
        while (ancestors.length && ancestors.at(-1).holder !== this) ancestors.pop();
        if (ancestors.some((it) => it.item === item)) return "[Circular]";
        const holder = toPlainValue(key, item);
        if (typeof holder === "object") ancestors.push({ item, holder });
        return holder;
      });
    } catch {
      return Object.prototype.toString.call(value);
    }
  }

  let logCharsLeft;
  function log(...values) {
    if (logCharsLeft < 0) return;
    if (typeof values[0] === "string") {
      const substitute = (mark) => (values.length > 1 ? formatValue(values.splice(1, 1)[0]) : mark);
      values[0] = values[0].replace(/%[sdifoOj]/g, substitute);
    }
    const text = `${values.map(formatValue).join(" ").slice(0, logCharsLeft)}\n`;
    logCharsLeft -= text.length;
    send("log", stringify(text));
  }
  const printers = ["log", "info", "warn", "error", "debug", "dir", "table", "trace", "group", "groupCollapsed", "count"];
  globalThis.console = {
    ...Object.fromEntries(printers.map((name) => [name, log])),
    ...Object.fromEntries(["groupEnd", "countReset", "clear", "time", "timeLog", "timeEnd"].map((name) => [name, () => {}])),
    assert: (condition, ...values) => void (condition || log("Assertion failed", ...values)),
  };

  class ApiError extends Error {}
  ApiError.prototype.name = "ApiError";
  globalThis.ApiError = ApiError;

  const pendingCalls = new Map();
  let calls = 0;
  let limits;
  let returned;

  // Send a tool call to the worker, and return a promise that `settle` resolves or rejects.
  function call(tool, parameters) {
    const error = new ApiError(); // created now, while the caller's line is on the stack
    return new Promise((resolve, reject) => {
      const text = toJson(parameters ?? {}) ?? "null";
      if (returned !== undefined) return;
      if (text.length > limits.argument_chars) {
        const message = "The arguments are over the limit of 16 MiB.";
        throw Object.assign(error, { message, details: { error: "failed", code: "limit_exceeded", tool, message } });
      }
      pendingCalls.set(++calls, { resolve, reject, error });
      send("call", `${calls} ${stringify(tool.slice(0, 300))} ${text}`);
    });
  }

  function settle({ id, value, details }) {
    const { resolve, reject, error } = pendingCalls.get(id);
    pendingCalls.delete(id);
    if (details) reject(Object.assign(error, { message: details.message, details }));
    else resolve(value);
  }

  // Any name can be called, and the gate decides whether the tool exists. The exceptions are the properties that
  // JavaScript itself looks up.
  const isTool = (name) => typeof name === "string" && !["then", "toJSON", "toString", "valueOf"].includes(name);
  function createApi(names) {
    const member = (first) =>
      new Proxy((parameters) => call(first, parameters), {
        get: (target, name) => (isTool(name) ? (parameters) => call(`${first}.${name}`, parameters) : target[name]),
      });
    return new Proxy(Object.fromEntries(names.map((name) => [name, true])), {
      get: (target, name) => (isTool(name) ? member(name) : target[name]),
    });
  }

  function describeThrown(thrown) {
    let fields = { message: formatValue(thrown) };
    try {
      if (thrown instanceof Error) fields = { name: String(thrown.name), message: String(thrown.message) };
    } catch {}
    return { name: fields.name?.slice(0, 100), message: fields.message.slice(0, 10000), line: lineOf.get(thrown) };
  }

  const unhandled = new Map();
  function track(promise, reason, isHandled) {
    if (isHandled) unhandled.delete(promise);
    else unhandled.set(promise, reason);
  }

  function reportUnhandled() {
    const reasons = [...new Set(unhandled.values())];
    if (reasons.length) send("unhandled", stringify({ count: reasons.length, ...describeThrown(reasons[0]) }));
  }

  function fail(kind, thrown, known) {
    reportUnhandled();
    send("failed", stringify({ error: kind, ...describeThrown(thrown), ...known }));
  }

  async function start(request) {
    limits = request;
    logCharsLeft = request.log_bytes;
    globalThis.api = createApi(request.names);
    let main;
    try {
      main = evaluate(`${"\n".repeat(PADDING)}(async () => {"use strict";${request.code}\n})`);
    } catch (error) {
      return fail("syntax_error", error, request.syntax_error);
    }
    try {
      const value = await main();
      let text;
      try {
        text = toJson(value) ?? "null";
      } catch (error) {
        return fail("program_error", error, { message: `What the program returned is not JSON: ${formatValue(error)}` });
      }
      returned = text.slice(0, request.result_chars + 1); // pending jobs still run, but cannot start calls
    } catch (thrown) {
      fail("program_error", thrown);
    }
  }

  function receive(text) {
    if (text) {
      if (limits) settle(parse(text));
      else start(parse(text));
      return;
    }
    if (returned !== undefined || !pendingCalls.size) reportUnhandled();
    if (returned !== undefined) send("returned", returned);
  }

  return (name) => ({ receive, track })[name];
})();
