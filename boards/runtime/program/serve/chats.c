// Which session answers a request. Starting one copies what any cache shares with its prompt, but
// replaces the session's own. So a chat keeps its session, and other requests get other ones.
#include "program/serve/client.h"

// The first slot is for requests that do not look like a chat, such as those for its title.
enum { SIDE_SLOT = 0 };

static uint64_t hash_messages(Client *client, const Json *messages, size_t count) {
  client->scratch.count = 0;
  for (const Json *each = messages->first; each && count--; each = each->next)
    write_compact_json(&client->trap, each, &client->scratch);
  return add_to_hash(NO_HASH, client->scratch.items, client->scratch.count);
}

static ChatSlot *continued_chat(Client *client, const Json *messages) {
  ChatSlot *slots = client->served->chats, *longest = NULL;
  for (ChatSlot *slot = slots + 1; slot < slots + CHAT_SLOTS; slot++)
    if (slot->message_count && slot->message_count <= messages->count &&
        (!longest || slot->message_count > longest->message_count) &&
        slot->hash == hash_messages(client, messages, slot->message_count))
      longest = slot;
  return longest;
}

// However many requests come between its turns, the chat that went on last is spared.
static ChatSlot *least_needed(ChatSlot *slots) {
  ChatSlot *spared = NULL, *oldest = NULL;
  for (ChatSlot *slot = slots + 1; slot < slots + CHAT_SLOTS; slot++)
    if (slot->was_continued && (!spared || slot->last_used > spared->last_used)) spared = slot;
  for (ChatSlot *slot = slots + 1; slot < slots + CHAT_SLOTS; slot++)
    if (slot != spared && (!oldest || slot->last_used < oldest->last_used)) oldest = slot;
  return oldest;
}

skd_session *choose_session(Client *client, const Json *messages, bool is_streamed) {
  Served *served = client->served;
  ChatSlot *slot = &served->chats[SIDE_SLOT];
  if (is_json(messages, JSON_ARRAY) && (is_streamed || messages->count > 1)) {
    ChatSlot *continued = continued_chat(client, messages);
    slot = continued ? continued : least_needed(served->chats);
    slot->was_continued =
        continued && (slot->was_continued || messages->count > slot->message_count);
    slot->hash = hash_messages(client, messages, messages->count);
    slot->message_count = messages->count;
    slot->last_used = ++served->clock;
  }
  skd_error error = {.size = sizeof error};
  if (!slot->session)
    require(client, skd_session_open(served->model, &slot->session, &error), &error);
  return slot->session;
}
