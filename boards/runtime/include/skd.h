// libskd runs a skdeploy bundle inside your program. examples/voice_command.c shows it in use.
//
//   Text:  skd_model_open, skd_session_open, then for each request skd_start_text or
//          skd_start_chat, and skd_next until SKD_END. skd_start takes token ids instead.
//   Audio: skd_model_open, skd_listener_open, then skd_listener_next until SKD_END, and
//          skd_listener_feed whenever it says SKD_NEEDS_AUDIO.
//
// The library has no global state. It never prints, exits, handles a signal or changes the CPU
// affinity of a thread of yours. A bundle holds machine code, so open only those that you trust.
//
// Threads: a model may be shared. A session belongs to one thread at a time, except for
// skd_cancel. The sessions of one model take turns, a step each, since one step uses every core.
// Kernels also run on the thread that calls skd_model_open or skd_next, so give it 512 KiB of
// stack: musl's default for a new thread is less.
//
// Structures: each begins with `size`. Set it to the sizeof that you compiled with, and leave
// every field that you do not use as zero, which is its default:
//
//   skd_request request = {.size = sizeof request, .ids = ids, .id_count = count};
//
// Later versions only add fields at the end, so a program keeps working with a later library.
#ifndef SKD_H
#define SKD_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define SKD_API __attribute__((visibility("default")))

// The library's release, such as "0.1.0".
SKD_API const char *skd_version(void);

// Errors

typedef enum {
  SKD_OK = 0,
  SKD_INVALID = -1,        // An argument is wrong.
  SKD_NO_MEMORY = -2,      // The memory of the board, or of its GPU, ran out.
  SKD_UNREADABLE = -3,     // A file cannot be opened.
  SKD_DAMAGED = -4,        // A file is not what `skdeploy build` wrote.
  SKD_UNSUPPORTED = -5,    // The bundle is for another board, driver or version of libskd.
  SKD_DEVICE_FAILED = -6,  // A kernel or the GPU failed. Close the model and open it again.
  SKD_TOO_LONG = -7,       // The prompt or the audio is longer than the model takes.
  SKD_NOT_FINITE = -8,     // The model gave a logit that is NaN or infinite.
} skd_status;

#define SKD_MESSAGE_SIZE 512

// A function that fails describes the cause here. Pass NULL if you do not want it.
typedef struct {
  size_t size;
  char message[SKD_MESSAGE_SIZE];
} skd_error;

// Models

typedef struct skd_model skd_model;

typedef struct {
  size_t size;
  // The file of external weights. Default: a bundle's own model.irpa, if it has one.
  const char *weights_path;
  // A folder for compiled shaders and shared prefixes, made if need be. Default: keep nothing.
  const char *cache_dir;
  // Names these very weights, so that no other model's prefixes are taken for its own.
  // Default: a hash of a bundle's manifest. A bare module keeps no prefixes without it.
  const char *cache_key;
  // The memory for the caches of all sessions. Past it, those that were used longest ago are
  // dropped, but never the latest or one in mid-request. Default: a quarter of the memory that
  // the weights leave.
  size_t cache_bytes;
  // Default: one for each big core, up to 8. A GPU ignores it.
  size_t threads;
  // The file that schemas need. Default: a bundle's own vocabulary.trie, if it has one.
  const char *vocabulary_path;
} skd_model_options;

typedef struct {
  size_t size;
  size_t vocab_size;
  size_t max_positions;  // the most ids of a prompt and its reply, less the reply's last
  size_t max_samples;    // the most audio for one request; 0 for a language model
  size_t step_version;   // of the module's entries, as in a manifest
  size_t cache_bytes;    // what its sessions hold now
} skd_model_info;

// `path` is a bundle's folder, or a module whose name ends in .vmfb. `options` may be NULL.
SKD_API skd_status skd_model_open(const char *path, const skd_model_options *options,
                                  skd_model **model, skd_error *error);
SKD_API skd_status skd_model_get_info(skd_model *model, skd_model_info *info, skd_error *error);
// Closes its sessions too. No other thread may be using any of them. NULL is ignored.
SKD_API void skd_model_close(skd_model *model);

// Sessions

// A session runs one request at a time, and keeps its cache. Use one for each conversation.
typedef struct skd_session skd_session;

SKD_API skd_status skd_session_open(skd_model *model, skd_session **session, skd_error *error);
// Ends its request, and frees its cache and its audio.
SKD_API void skd_session_reset(skd_session *session);
// The cache of the session that was closed last still serves later requests. NULL is ignored.
SKD_API void skd_session_close(skd_session *session);

// Requests

enum {
  SKD_IGNORE_STOPS = 1,     // Go on past the model's stop tokens.
  SKD_WITH_LOGITS = 2,      // Give each token's logits. This skips a two-stage head.
  SKD_PREFILL_ONLY = 4,     // Make no token: only compute the prompt, for a later request to reuse.
  SKD_NO_REUSE = 8,         // Compute the whole prompt, whatever the caches hold.
  SKD_NO_SPECULATION = 16,  // Compute one token a step. The tokens are the same either way.
  SKD_WITH_LOGPROBS = 32,   // Give each token's log-probability. This skips a two-stage head.
  SKD_LOOSE_SCHEMA = 64,    // Do not refuse keywords that cannot be enforced: you will check them.
  SKD_WITH_TIMESTAMPS = 128,  // Whisper: hold its timestamps to their rules. The prompt must ask.
};

#define SKD_MOST_ALTERNATIVES 20

typedef struct {
  size_t size;
  // The whole prompt. The longest prefix of it that any session holds is not computed again.
  const int32_t *ids;
  size_t id_count;
  // The most tokens to make, a stop token included. Default and limit: until the context is full.
  size_t max_tokens;
  size_t flags;
  // Fed to the model in place of its own first choices, which are still reported.
  const int32_t *forced_ids;
  size_t forced_count;
  // Default: the model's.
  size_t threads;

  // How many leading ids later processes will use too, such as a system prompt. Unless a session
  // holds their cache, it is read from the model's `cache_dir`, or else written there.
  size_t shared_count;
  // The most that all such files may take. The oldest make room. Default: 256.
  size_t disk_megabytes;
  // How many leading ids the next request will surely repeat. A model with sliding windows cannot
  // rewind, and so keeps a copy of them as they are there. Default: `shared_count`.
  size_t stable_count;

  // For a speech model: mono audio at 16 kHz, from -1 to 1. It follows the first `kept_samples`
  // of the session's last request. A streaming model encodes only what is new if all the earlier
  // audio is kept, and was a whole number of its frames. A refused request leaves only the kept.
  const float *samples;
  size_t sample_count;
  size_t kept_samples;

  // The threads for the prompt and the audio, which may use more well. Default: `threads`.
  size_t prefill_threads;

  // For a language model: sampling, as docs/replies.md describes it. With all of these zero,
  // decoding is greedy. The same seed and prompt give the same reply.
  uint64_t seed;
  float temperature, top_p, min_p;
  float repetition_penalty, presence_penalty, frequency_penalty;
  size_t top_k;
  // Never chosen; and never chosen as the first token. A speech model takes these too, in place of
  // its own, which suit only its usual prompt.
  const int32_t *suppressed_ids;
  size_t suppressed_count;
  const int32_t *first_suppressed_ids;
  size_t first_suppressed_count;
  // With SKD_WITH_LOGPROBS: how many of the likeliest tokens to list beside each.
  size_t alternative_count;

  // A JSON Schema that the reply must satisfy, as UTF-8 text.
  const char *schema;
  // JSON that describes tool calls and reasoning; see docs/runner.md.
  const char *reply_form;
  // The start of such a reply, if the prompt ends with it.
  const char *begun;
} skd_request;

typedef enum {
  SKD_PROGRESS = 1,  // Part of the prompt or the audio has been taken in.
  SKD_TOKEN = 2,
  SKD_END = 3,
  SKD_TOOL_CALL = 4,    // After a reply's last token: one for each call that passed its checks.
  SKD_NEEDS_AUDIO = 5,  // A listener has done all that it can with what it was fed.
  SKD_PARTIAL = 6,      // A guess at the speech so far, which later events replace.
  SKD_SEGMENT = 7,      // The final text of the speech between two pauses, or two timestamps.
} skd_event_kind;

typedef enum {
  SKD_STOPPED = 1,    // The last token was a stop token, or completed a schema or stop string.
  SKD_LENGTH = 2,     // The request's tokens have all been made.
  SKD_CANCELLED = 3,  // by skd_cancel
} skd_finish;

typedef struct {
  int32_t token;
  float logprob;
} skd_alternative;

typedef struct {
  size_t size;
  int32_t kind;         // an skd_event_kind
  int32_t finish;       // an skd_finish, with SKD_END and with a reply's last token
  int32_t token;        // with SKD_TOKEN
  const float *logits;  // with SKD_TOKEN, if asked for: valid until the session's next call
  size_t position;      // how many ids the session's cache holds
  size_t cached_count;  // how many of the prompt's did not have to be computed
  size_t step_count;    // how many steps made its tokens: fewer than those, with speculation
  // With SKD_WITH_LOGPROBS: the model's own, before any penalty, temperature or schema.
  float logprob;
  const skd_alternative *alternatives;  // likeliest first; valid as `logits` is
  size_t alternative_count;

  // skd_start leaves the rest zero. Strings are UTF-8, end with a NUL, and are valid as `logits`
  // is.

  // With SKD_TOKEN: what it adds to the reply. That is whole characters, and never a part of a
  // stop string or a tool call, so it may be empty. With SKD_END: the whole reply or transcript.
  const char *text;
  size_t text_size;  // A model can write a NUL of its own.
  // The event as `skd run --stream --json` prints it. With SKD_END that is the whole result.
  const char *result;
  size_t is_reasoning;  // with SKD_TOKEN: 1 inside the model's reasoning, tags included
  // With SKD_TOOL_CALL. The arguments are a JSON object that satisfies the tool's schema.
  const char *call_id, *call_name, *call_arguments;
  size_t prompt_count;    // how many ids the prompt has
  size_t dropped_count;   // how many messages "drop_oldest" left out, after the system's
  double start_s, end_s;  // with SKD_SEGMENT: where it is in the audio
} skd_event;

// Begins a request, in place of any that the session has not finished. Its arrays are copied.
SKD_API skd_status skd_start(skd_session *session, const skd_request *request, skd_error *error);

// Begins a reply to a conversation. `request` is the JSON of OpenAI's chat completion request:
//
//   {"messages": [{"role": "user", "content": "Turn the light on"}], "tools": [...], "seed": 1}
//
// docs/on-board.md lists its keys. Null means absent, and unknown keys are ignored. Decoding is
// greedy unless a key says otherwise. A prompt that leaves no room for a reply is SKD_TOO_LONG.
// A bundle whose tokenizer or template the board cannot follow exactly is SKD_UNSUPPORTED.
SKD_API skd_status skd_start_chat(skd_session *session, const char *request, skd_error *error);

// Begins a reply to one user turn. With "raw", or if the model has no chat template, it continues
// the text instead. `options` is NULL, or JSON with the keys of skd_start_chat but "messages".
SKD_API skd_status skd_start_text(skd_session *session, const char *prompt, const char *options,
                                  skd_error *error);

// Computes one step on the calling thread and the model's own, and gives its event. SKD_END or an
// error ends the request; the session can then start another.
SKD_API skd_status skd_next(skd_session *session, skd_event *event, skd_error *error);

// Ends the session's request soon: its next event, or the one after, is SKD_END. A prefill stops
// after the current kernel on a CPU, and after the current submission on a GPU. You may call this
// from any thread or signal handler, for as long as the session is open.
SKD_API void skd_cancel(skd_session *session);

// Listeners

// A listener transcribes one stream of audio, of any length, with a speech model. It belongs to one
// thread at a time, except for skd_listener_cancel. Close it before its model.
typedef struct skd_listener skd_listener;

typedef struct {
  size_t size;
  size_t sample_rate;    // From 1000 to 768000. Default: 16000.
  const char *language;  // For Whisper: a code, locale or English name. Default: detect it.
  size_t partials;       // 1 asks for SKD_PARTIAL, which only a streaming model gives.
  size_t max_tokens;     // for each segment. Default: as many as speech of its length can have.
  size_t threads;        // Default: the model's.
  size_t is_recording;   // 1 cuts as for a file, into fewer segments. Default: at each pause.
  size_t keeps_result;   // 1 gives SKD_END its `text` and `result`, which grow with the audio.
  // 1 gives segments that are short enough for subtitles. Whisper times them itself, and then gives
  // no SKD_TOKEN. Any other model's audio is cut at every pause.
  size_t timestamps;
  const char *prompt;  // For Whisper: UTF-8 text whose words and spellings it should prefer.
} skd_listener_options;

// `options` may be NULL.
SKD_API skd_status skd_listener_open(skd_model *model, const skd_listener_options *options,
                                     skd_listener **listener, skd_error *error);
// Copies mono samples, and computes nothing. A count of 0 ends the audio. A step can take seconds,
// so feed a microphone's between any two events, or give its source a long buffer.
SKD_API skd_status skd_listener_feed(skd_listener *listener, const int16_t *samples, size_t count,
                                     skd_error *error);
// The same, for samples from -1 to 1.
SKD_API skd_status skd_listener_feed_floats(skd_listener *listener, const float *samples,
                                            size_t count, skd_error *error);
// Computes one step, and gives its event. SKD_END comes once the audio has ended. After an error,
// the listener can only be closed.
SKD_API skd_status skd_listener_next(skd_listener *listener, skd_event *event, skd_error *error);
// Makes SKD_END come soon. You may call this from any thread or signal handler.
SKD_API void skd_listener_cancel(skd_listener *listener);
SKD_API void skd_listener_close(skd_listener *listener);  // NULL is ignored.

#ifdef __cplusplus
}
#endif

#endif
