// Opens a bundle, and reads the description that its module carries.
#include "engine/model.h"

#include "engine/bundle_files.h"
#include "engine/tables.h"
#include "os/pages.h"
#include "os/threads.h"

#define UNREADABLE "its description is unreadable"

enum { LARGEST_COUNT = 1 << 28, MOST_CACHE_BYTES_32 = 512 << 20 };

static uint32_t number_in(skd_model *model, Bytes text) {
  uint32_t number;
  if (!parse_uint32(text, &number) || number > LARGEST_COUNT) damaged(&model->trap, UNREADABLE);
  return number;
}

static uint32_t read_number(skd_model *model, const char *key) {
  return number_in(model, find_attribute(model->decode, key));
}

static size_t count_items(Bytes list) {
  size_t count = 0;
  for (; list.size; count++) take_until(&list, ',');
  return count;
}

static Numbers read_numbers(skd_model *model, const char *key) {
  Bytes list = find_attribute(model->decode, key);
  Numbers numbers = {.count = count_items(list)};
  numbers.items = keep(&model->trap, &model->vm.arena, numbers.count, sizeof(uint32_t));
  for (size_t i = 0; i < numbers.count; i++)
    numbers.items[i] = number_in(model, take_until(&list, ','));
  return numbers;
}

// "NAME KIND ROW_WORDS POSITIONS_PER_ROW FIXED_ROWS". The sizes alone say how to treat a kind.
static StatePart read_part(skd_model *model, Bytes text) {
  take_until(&text, ' ');
  take_until(&text, ' ');
  StatePart part;
  part.row_words = number_in(model, take_until(&text, ' '));
  part.positions_per_row = number_in(model, take_until(&text, ' '));
  part.fixed_rows = number_in(model, text);
  if (!part.row_words || !part.positions_per_row) damaged(&model->trap, UNREADABLE);
  return part;
}

static void read_state(skd_model *model) {
  Bytes list = find_attribute(model->decode, "skd.state");
  model->part_count = count_items(list);
  model->parts = keep(&model->trap, &model->vm.arena, model->part_count, sizeof(StatePart));
  model->can_rewind = true;
  for (size_t i = 0; i < model->part_count; i++) {
    model->parts[i] = read_part(model, take_until(&list, ','));
    if (model->parts[i].fixed_rows) model->can_rewind = false;
  }
}

// Returns how many references follow `opening`, or SIZE_MAX if anything else does.
static size_t references_after(Bytes types, const char *opening) {
  size_t start = strlen(opening);
  if (types.size < start || !equals((Bytes){types.data, start}, opening)) return SIZE_MAX;
  for (size_t i = start; i < types.size; i++)
    if (types.data[i] != 'r') return SIZE_MAX;
  return types.size - start;
}

static const Function *find_entry(skd_model *model, const char *name, const char *opening,
                                  size_t references, const char *first_results,
                                  size_t more_results) {
  const Function *entry = find_export(&model->vm.module, name);
  if (!entry || references_after(entry->signature.parameters, opening) != references ||
      references_after(entry->signature.results, first_results) != more_results)
    damaged(&model->trap, "a step entry does not match its description");
  return entry;
}

static void read_hearing(skd_model *model) {
  Hearing *hearing = &model->hearing;
  hearing->max_samples = read_number(model, "skd.max_samples");
  hearing->frame_samples = read_number(model, "skd.frame_samples");
  hearing->frames_before = read_number(model, "skd.frames_before");
  hearing->frames_ahead = read_number(model, "skd.frames_ahead");
  hearing->heard_widths = read_numbers(model, "skd.heard_widths");
  hearing->cross_count = read_number(model, "skd.cross_count");
  size_t taken = hearing->heard_widths.count;
  bool streams = hearing->frame_samples > 0;
  if (!hearing->max_samples || streams != (taken > 0) || (streams && taken < hearing->cross_count))
    damaged(&model->trap, UNREADABLE);
  model->encode =
      find_entry(model, "encode", "ri", taken, "", taken ? taken : hearing->cross_count);
}

static void check_version(skd_model *model) {
  const char *path = model->vm.module.path;
  model->decode = find_export(&model->vm.module, "decode");
  if (!model->decode || !find_attribute(model->decode, "skd.version").data)
    fail(&model->trap, SKD_UNSUPPORTED,
         "%.300s has no step entries: it is not a language or speech model, or an earlier "
         "skdeploy built it; build it again",
         path);
  uint32_t version = read_number(model, "skd.version");
  if (version != STEP_VERSION)
    fail(&model->trap, SKD_UNSUPPORTED,
         "step entry version mismatch: %.300s has version %" PRIu32
         ", and libskd %s has version %d",
         path, version, skd_version(), STEP_VERSION);
}

static void read_description(skd_model *model) {
  check_version(model);
  model->vocab_size = read_number(model, "skd.vocab_size");
  model->max_positions = read_number(model, "skd.max_positions");
  model->stop_ids = read_numbers(model, "skd.stop_ids");
  read_state(model);
  size_t parts = model->part_count;
  if (find_attribute(model->decode, "skd.max_samples").data) {
    read_hearing(model);
  } else {
    model->prefill = find_entry(model, "prefill", "riii", parts, "rr", parts);
    model->has_shortlist = read_number(model, "skd.has_shortlist");
    model->checks_drafts = read_number(model, "skd.checks_drafts");
    model->prefill_limit = find_entry(model, "prefill_limit", "i", 0, "i", 0);
  }
  find_entry(model, "decode", "iii", parts + model->hearing.cross_count, "rr", parts);
}

// The manifest holds the SHA-256 of every file.
static uint64_t hash_manifest(skd_model *model, const char *folder) {
  Bytes manifest =
      map_file(&model->trap, bundle_file(&model->trap, &model->vm.arena, folder, MANIFEST));
  uint64_t hash = add_to_hash(NO_HASH, manifest.data, manifest.size);
  unmap(manifest);
  return hash;
}

static size_t default_budget(const Vm *vm) {
  uint64_t weights = vm->module.file.size, memory = physical_memory();
  for (size_t i = 0; i < vm->archives.count; i++) weights += ((Bytes *)vm->archives.items)[i].size;
  uint64_t budget = memory > weights ? (memory - weights) / 4 : 0;
  return sizeof(size_t) == 4 && budget > MOST_CACHE_BYTES_32 ? MOST_CACHE_BYTES_32 : (size_t)budget;
}

static void open_own_tables(skd_model *model, const char *folder) {
  model->tables = keep(&model->trap, &model->vm.arena, 1, sizeof *model->tables);
  for (TableName name = 0; name < TABLE_COUNT; name++)
    model->tables->all[name].path =
        bundle_file(&model->trap, &model->vm.arena, folder, TABLE_FILES[name]);
  open_tables(&model->trap, model->tables);
}

void open_model(skd_model *model, const char *path, const skd_model_options *options) {
  Trap *trap = &model->trap;
  Vm *vm = &model->vm;
  const char *weights = options->weights_path, *key = options->cache_key;
  const char *vocabulary = options->vocabulary_path;
  const char *extension = strrchr(path, '.');
  bool is_bundle = !extension || strcmp(extension, ".vmfb") != 0;
  if (is_bundle) {
    model->identity = hash_manifest(model, path);
    open_own_tables(model, path);
    if (!weights) weights = bundle_file(trap, &vm->arena, path, "model.irpa");
    if (!vocabulary) vocabulary = bundle_file(trap, &vm->arena, path, "vocabulary.trie");
    path = bundle_file(trap, &vm->arena, path, "model.vmfb");
    if (!path) damaged(trap, "it lists no module");
  }
  if (vocabulary) vocabulary = keep_text(trap, &vm->arena, "%s", vocabulary);
  if (weights) open_parameters(vm, bytes_of("model"), weights);
  load_module(vm, path);
  read_description(model);
  if (vocabulary) open_vocabulary(trap, &model->vocabulary, vocabulary, model->vocab_size);
  trap->blamed_path = vm->module.path;

  if (key) model->identity = add_to_hash(NO_HASH, key, strlen(key));
  model->identity = add_to_hash(model->identity, &vm->module.code_hash, sizeof(uint64_t));
  // A manifest does not speak for weights from elsewhere.
  bool is_identified = key || (is_bundle && !options->weights_path);
  if (options->cache_dir && *options->cache_dir && is_identified)
    model->prefix_folder = keep_text(trap, &vm->arena, "%s/prefixes", options->cache_dir);
  model->cache_budget = options->cache_bytes ? options->cache_bytes : default_budget(vm);
  start_vm(vm, (DeviceOptions){.cache_folder = options->cache_dir,
                               .threads = (unsigned)smaller(options->threads, MOST_THREADS),
                               .spin_microseconds = -1});
}

bool is_stop(const skd_model *model, int32_t token) {
  for (size_t i = 0; i < model->stop_ids.count; i++)
    if (model->stop_ids.items[i] == (uint32_t)token) return true;
  return false;
}
