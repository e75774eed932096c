// Drives libllama as our runner is driven: ids in, ids out, with no Python and no tokenizer.
//
//   llama_peer info
//   llama_peer quantize SOURCE TARGET q8|q4
//   llama_peer generate MODEL THREADS FLASH REPACK TOKENS < ids   a line for each token
//   llama_peer score MODEL < ids                                  f32 logits after each id

#include <llama.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_IDS = 1 << 16 };
static llama_token ids[MOST_IDS];

static void require(int condition, const char *failure) {
  if (condition) return;
  fprintf(stderr, "llama_peer: %s\n", failure);
  exit(1);
}

static void log_errors(enum ggml_log_level level, const char *text, void *unused) {
  (void)unused;
  if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

static struct llama_context *load(const char *path, int positions, int threads, int flash,
                                  int repack) {
  struct llama_model_params loading = llama_model_default_params();
  loading.use_extra_bufts = repack;
  struct llama_model *model = llama_model_load_from_file(path, loading);
  require(model != NULL, "cannot load the model");
  struct llama_context_params running = llama_context_default_params();
  running.n_ctx = running.n_batch = positions;
  running.n_threads = running.n_threads_batch = threads;
  running.flash_attn_type = flash ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
  running.swa_full = false;
  struct llama_context *context = llama_init_from_model(model, running);
  require(context != NULL, "cannot make a context");
  return context;
}

static int vocabulary(struct llama_context *context) {
  return llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
}

// In two passes, so that the compiler vectorises the longer one.
static llama_token argmax(const float *logits, int count) {
  float best = logits[0];
  for (int i = 1; i < count; i++) best = logits[i] > best ? logits[i] : best;
  llama_token token = 0;
  while (token < count - 1 && logits[token] != best) token++;
  return token;
}

static void generate(char **arguments) {
  int count = fread(ids, sizeof *ids, MOST_IDS, stdin), tokens = atoi(arguments[4]);
  struct llama_context *context = load(arguments[0], count + tokens, atoi(arguments[1]),
                                       atoi(arguments[2]), atoi(arguments[3]));
  puts("ready");
  for (; tokens; tokens--, count = 1) {
    require(!llama_decode(context, llama_batch_get_one(ids, count)), "cannot decode");
    ids[0] = argmax(llama_get_logits_ith(context, -1), vocabulary(context));
    printf("%d\n", ids[0]);
  }
}

static void score(const char *path) {
  int count = fread(ids, sizeof *ids, MOST_IDS, stdin);
  struct llama_context *context = load(path, count, 1, 0, 1);
  struct llama_batch batch = llama_batch_init(count, 0, 1);
  batch.n_tokens = count;
  for (int i = 0; i < count; i++) {
    batch.token[i] = ids[i];
    batch.pos[i] = i;
    batch.n_seq_id[i] = batch.logits[i] = 1;
    batch.seq_id[i][0] = 0;
  }
  require(!llama_decode(context, batch), "cannot decode");
  for (int i = 0; i < count; i++)
    fwrite(llama_get_logits_ith(context, i), sizeof(float), vocabulary(context), stdout);
}

static void quantize(char **arguments) {
  llama_model_quantize_params options = llama_model_quantize_default_params();
  options.ftype = strcmp(arguments[2], "q4") ? LLAMA_FTYPE_MOSTLY_Q8_0 : LLAMA_FTYPE_MOSTLY_Q4_0;
  require(!llama_model_quantize(arguments[0], arguments[1], &options), "cannot quantize");
}

int main(int count, char **arguments) {
  llama_log_set(log_errors, NULL);
  llama_backend_init();
  if (count == 2 && !strcmp(arguments[1], "info")) {
    puts(llama_print_system_info());
  } else if (count == 5 && !strcmp(arguments[1], "quantize")) {
    quantize(arguments + 2);
  } else if (count == 7 && !strcmp(arguments[1], "generate")) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    generate(arguments + 2);
  } else {
    require(count == 3 && !strcmp(arguments[1], "score"), "see llama_peer.c for the usage");
    score(arguments[2]);
  }
  return 0;
}
