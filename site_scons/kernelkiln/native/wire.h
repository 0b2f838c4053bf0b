/* The compiler's side of wire.py. */
#include <stdint.h>

enum order {
  GO_ON = 'U', DELIVER = 'D', RUN_HERE = 'O', TRY = 'T', STOP = 'S', END = 'E', EXIT = 'X', START_AS = 'A', ASK_AS = 'R'
};

struct message {
  char order;
  char* texts;
};

static int write_all(int file, const char* bytes, size_t left, int is_socket) {
  while (left) {
    ssize_t done = RETRIED(is_socket ? send(file, bytes, left, MSG_NOSIGNAL) : write(file, bytes, left));
    if (done < 0 && errno != EAGAIN) return 0;
    if (done < 0) poll(&(struct pollfd){file, POLLOUT}, 1, -1);
    if (done > 0) bytes += done, left -= done;
  }
  return 1;
}

static int read_all(int file, char* bytes, size_t left) {
  for (ssize_t got; left; bytes += got, left -= got)
    if ((got = RETRIED(read(file, bytes, left))) <= 0) return 0;
  return 1;
}

static int send_texts(int service, const char* const* texts, size_t count) {
  uint32_t size = 0;
  for (size_t i = 0; i < count; ++i) size += strlen(texts[i]) + 1;
  char *whole = malloc(sizeof size + size), *end = whole + sizeof size;
  if (!whole) return 0;
  memcpy(whole, &size, sizeof size);
  for (size_t i = 0; i < count; ++i) end = stpcpy(end, texts[i]) + 1;
  int is_sent = write_all(service, whole, end - whole, 1);
  free(whole);
  return is_sent;
}

/* Its order is 0 once the service is gone. */
static struct message receive(int service) {
  uint32_t size;
  char* bytes = read_all(service, (char*)&size, sizeof size) && size ? malloc(size) : 0;
  return bytes && read_all(service, bytes, size) ? (struct message){bytes[0], bytes + 2} : (struct message){0};
}

static char* next_text(struct message* message) {
  char* text = message->texts;
  message->texts += strlen(text) + 1;
  return text;
}
