/* Bounded streams, and tasks that take turns, each on a stack of its own.
 * A task runs until a stream stops it. If no stream moves for a whole turn, that is a deadlock.
 */
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <functional>
#include <list>
#include <memory>

namespace concurrent {

struct task {
    std::function<void()> body;
    int *unfinished;
    std::unique_ptr<char[]> stack;
    ucontext_t context;
    const char *blocked_on;
    bool done;
};

struct scheduler {
    std::list<task> tasks;
    task *running = nullptr;
    ucontext_t context;
    long moves = 0;
};

inline scheduler &all()
{
    static scheduler only;
    return only;
}

inline void turn()
{
    scheduler &s = all();
    const long before = s.moves;
    for (task &each : s.tasks) {
        s.running = &each;
        swapcontext(&s.context, &each.context);
    }
    s.running = nullptr;
    s.tasks.remove_if([](const task &each) { return each.done; });
    if (s.moves != before) return;
    std::fputs("DEADLOCK on", stderr);
    for (const task &each : s.tasks) std::fprintf(stderr, " %s", each.blocked_on);
    std::exit(1);
}

inline void wait(const char *reason)
{
    task *const self = all().running;
    if (!self) return turn();
    self->blocked_on = reason;
    swapcontext(&self->context, &all().context);
}

inline void start()
{
    task &self = *all().running;
    self.body();
    self.done = true;
    --*self.unfinished;
    all().moves++;
}

/* A dataflow region. Its tasks start together, and it returns when all have ended. */
struct region {
    int unfinished = 0;

    void spawn(std::function<void()> body)
    {
        const size_t bytes = 1 << 20;
        all().tasks.emplace_back();
        task &made = all().tasks.back();
        made.body = body;
        made.unfinished = &unfinished;
        made.stack.reset(new char[bytes]);
        getcontext(&made.context);
        made.context.uc_stack.ss_sp = made.stack.get();
        made.context.uc_stack.ss_size = bytes;
        made.context.uc_link = &all().context;
        makecontext(&made.context, start, 0);
        unfinished++;
        all().moves++;
    }

    void join()
    {
        while (unfinished > 0) wait("(a region)");
        all().moves++;
    }
};

} // namespace concurrent

namespace hls {

template <typename T> class stream {
  public:
    explicit stream(const char *label) : name(label) {}
    void limit(size_t most) { depth = most; }
    bool empty() const { return beats.empty(); }

    void write(const T &beat)
    {
        while (beats.size() >= depth) concurrent::wait(name);
        beats.push_back(beat);
        concurrent::all().moves++;
    }

    T read()
    {
        while (empty()) concurrent::wait(name);
        const T beat = beats.front();
        beats.pop_front();
        concurrent::all().moves++;
        return beat;
    }

  private:
    const char *name;
    size_t depth = size_t(-1); /* of a port, which the bench fills beforehand */
    std::deque<T> beats;
};

} // namespace hls
