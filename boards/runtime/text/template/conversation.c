// Chooses a template and its variables as the host's Prompter does, and runs it.
#include <stdlib.h>
#include <time.h>

#include "text/template/nodes.h"
#include "text/template/turns.h"

enum { MOST_SLOTS = 4096 };

typedef struct {
  Machine machine;
  Arena arena;  // for what outlives one run of the machine
  const Json *messages, *tools, *arguments;
  Array *text;
  bool ignores_tools;
} Rendering;

static const Builtin *builtin_named(Trap *trap, Bytes name) {
  const Builtin *lists[] = {access_builtins,   comparison_builtins, global_builtins,
                            json_builtins,     number_builtins,     printing_builtins,
                            sequence_builtins, string_builtins,     unicode_builtins};
  for (size_t i = 0; i < COUNT(lists); i++)
    for (const Builtin *each = lists[i]; each->name; each++)
      if (equals(name, each->name)) return each;
  fail(trap, SKD_UNSUPPORTED, "the chat template needs `%.*s` from a newer skd; push it again",
       TEXT(excerpt_of(name)));
}

static uint32_t number_setting(Trap *trap, const Json *settings, const char *key) {
  uint32_t number;
  if (!parse_uint32(template_setting(trap, settings, key, JSON_NUMBER)->text, &number))
    damaged(trap, "a setting is out of range");
  return number;
}

static void load_table(Rendering *rendering) {
  Machine *machine = &rendering->machine;
  Trap *trap = machine->trap;
  const Template *template = machine->template;
  const Json *settings = read_json_bytes(trap, &rendering->arena, "template.table",
                                         template_section(template, SECTION_SETTINGS));
  machine->settings = settings;
  machine->nodes = template_section(template, SECTION_NODES);
  machine->texts = template_section(template, SECTION_TEXTS);
  machine->now = template->fixed_time ? template->fixed_time : time(NULL);
  machine->slot_count =
      LAMBDA_SLOTS + checked_index(trap, number_setting(trap, settings, "slots"), MOST_SLOTS + 1);
  const Json *names = template_setting(trap, settings, "builtins", JSON_ARRAY);
  machine->builtins = keep(trap, &rendering->arena, names->count, sizeof *machine->builtins);
  for (const Json *name = names->first; name; name = name->next)
    machine->builtins[machine->builtin_count++] = builtin_named(trap, name->text);
}

static const Json *without_nulls(Trap *trap, Arena *arena, const Json *messages) {
  JsonBuilder all = build_json(trap, arena, JSON_ARRAY);
  for (const Json *message = messages->first; message; message = message->next) {
    JsonBuilder kept = build_json(trap, arena, JSON_OBJECT);
    for (const Json *each = message->first; each; each = each->next)
      if (each->kind != JSON_NULL) add_json_member(&kept, each->key, each);
    add_json_item(&all, kept.json);
  }
  return all.json;
}

static const Json *variables_of(Machine *machine, const Json *messages, const Json *tools,
                                const Json *arguments) {
  Trap *trap = machine->trap;
  JsonBuilder all = build_json(trap, &machine->arena, JSON_OBJECT);
  add_json_member(&all, bytes_of("messages"), without_nulls(trap, &machine->arena, messages));
  add_json_member(&all, bytes_of("tools"), tools);
  add_json_member(&all, bytes_of("documents"), NULL);
  add_json_member(&all, bytes_of("add_generation_prompt"), &(Json){.kind = JSON_TRUE});
  for (const Json *each = all.json->first; each; each = each->next)
    if (member_by_bytes(arguments, each->key))
      raise_error(machine, "`%.*s` cannot be a template argument", TEXT(each->key));
  const Json *groups[] = {template_setting(trap, machine->settings, "tokens", JSON_OBJECT),
                          arguments};
  for (size_t i = 0; i < COUNT(groups); i++)
    for (const Json *each = groups[i] ? groups[i]->first : NULL; each; each = each->next)
      add_json_member(&all, each->key, each);
  merge_repeated_keys(trap, &machine->arena, all.json);
  return all.json;
}

// The text lasts until the next run.
static Bytes run_template(Machine *machine, const Json *messages, const Json *tools,
                          const Json *arguments) {
  const Json *roots = template_setting(machine->trap, machine->settings, "templates", JSON_OBJECT);
  const char *name = tools && member(roots, "tool_use") ? "tool_use" : "default";
  if (!member(roots, name))
    fail(machine->trap, SKD_INVALID,
         "the model has no default chat template, so it cannot take a system prompt, tools or a "
         "chat; give it a plain prompt with --raw");
  free_arena(&machine->arena);
  machine->output.count = machine->steps = machine->memory = 0;
  machine->slots = take_memory(machine, machine->slot_count, sizeof *machine->slots);
  machine->globals = value_from_json(machine, variables_of(machine, messages, tools, arguments));
  evaluate_node(machine, number_setting(machine->trap, roots, name));
  return bytes_in(&machine->output);
}

static bool leaves_tools_out(Rendering *rendering) {
  Machine *machine = &rendering->machine;
  const Json *probe = template_setting(machine->trap, machine->settings, "probe", JSON_ARRAY);
  Bytes with_tools = keep_bytes(machine->trap, &rendering->arena,
                                run_template(machine, probe, rendering->tools, NULL));
  return same_bytes(with_tools, run_template(machine, probe, NULL, NULL));
}

static const Json *with_developer_as_system(Trap *trap, Arena *arena, const Json *messages) {
  JsonBuilder all = build_json(trap, arena, JSON_ARRAY);
  const Json system = {JSON_STRING, .text = bytes_of("system")};
  for (const Json *each = messages->first; each; each = each->next)
    add_json_item(
        &all, has_role(each, "developer") ? with_member(trap, arena, each, "role", &system) : each);
  return all.json;
}

static void render(void *context) {
  Rendering *rendering = context;
  Machine *machine = &rendering->machine;
  Trap *trap = machine->trap;
  const Json *messages = rendering->messages, *tools = rendering->tools;
  if (rendering->arguments && rendering->arguments->kind != JSON_OBJECT)
    fail(trap, SKD_INVALID, "the template's arguments must be an object");
  load_table(rendering);
  if (!template_mentions(machine->template, bytes_of("developer")))
    messages = with_developer_as_system(trap, &rendering->arena, messages);
  if (tools && leaves_tools_out(rendering) && !names_all_tools(messages, tools)) {
    const Json *words = template_setting(trap, machine->settings, "tool_prompt", JSON_OBJECT);
    messages = with_tool_prompt(trap, &rendering->arena, words, messages, tools, &machine->output);
    tools = NULL;
  }
  write_bytes(trap, run_template(machine, messages, tools, rendering->arguments), rendering->text);
}

static void probe_tools(void *context) {
  Rendering *rendering = context;
  load_table(rendering);
  rendering->ignores_tools = leaves_tools_out(rendering);
}

static void run_and_free(Rendering *rendering, void (*work)(void *)) {
  Machine *machine = &rendering->machine;
  Trap *trap = machine->trap;
  const char *blamed_path = trap->blamed_path;
  if (!is_truthy(rendering->tools)) rendering->tools = NULL;
  trap->blamed_path = "template.table";
  skd_status status = attempt(trap, work, rendering);
  trap->blamed_path = blamed_path;
  free_arena(&rendering->arena);
  free_arena(&machine->arena);
  free(machine->output.items);
  free(machine->saved_slots.items);
  if (status != SKD_OK) longjmp(*trap->handler, 1);
}

bool ignores_tools(Trap *trap, const Template *template, const Json *tools) {
  Rendering rendering = {{.trap = trap, .template = template}, .tools = tools};
  run_and_free(&rendering, probe_tools);
  return rendering.ignores_tools;
}

void render_conversation(Trap *trap, const Template *template, const Json *messages,
                         const Json *tools, const Json *arguments, Array *text) {
  if (is_json(arguments, JSON_NULL)) arguments = NULL;
  run_and_free(&(Rendering){{.trap = trap, .template = template},
                            .messages = messages,
                            tools,
                            arguments,
                            text,
                            false},
               render);
}
