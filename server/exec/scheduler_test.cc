#include "server/exec/scheduler.h"

#include <future>
#include <random>

#include "core/limits.h"
#include "tests/harness/matchers.h"

namespace ferry::server {
namespace {

using absl::StatusCode;
using testing::ElementsAre;

constexpr StreamId kCompute = StreamId::kCompute, kGroup{1}, kOtherGroup{2};

// Its ops have names, and run until the test ends them.
class SchedulerTest : public testing::Test {
 protected:
  Tensor Range(int64_t begin, int64_t end) {
    return {.shape = {end - begin}, .storage = storage_, .offset_bytes = begin};
  }

  TaskId Submit(char name, Op op) {
    op.start = [this, name](const Launcher&, Done done) { running_[name] = std::move(done); };
    Done none;
    const TaskId id = Must(scheduler_->Enqueue(op, none));
    scheduler_->StartReady();
    return id;
  }

  void End(char name, absl::Status status = {}) { running_.extract(name).mapped()(status); }

  std::string Running() const {
    std::string names;
    for (const auto& [name, done] : running_) names += name;
    return names;
  }

  absl::StatusOr<bool> Wait(TaskId id, absl::Duration timeout = absl::Seconds(30)) {
    std::promise<absl::StatusOr<bool>> promise;
    auto answer = promise.get_future();
    scheduler_->Wait(id, timeout, {},
                     [promise = std::move(promise)](absl::StatusOr<bool> ended) mutable {
                       promise.set_value(ended);
                     });
    return answer.get();
  }

  std::unique_ptr<EventLoop> loop_ = Must(EventLoop::Start());
  std::shared_ptr<Scheduler> scheduler_ = std::make_shared<Scheduler>(*loop_);
  std::shared_ptr<Storage> storage_ = std::make_shared<Storage>();
  std::map<char, Done> running_;
};

TEST_F(SchedulerTest, AStreamRunsInOrderAndBesideOthers) {
  Submit('a', {.stream = kCompute});
  Submit('b', {.stream = kCompute});
  Submit('c', {.stream = kGroup});
  Submit('d', {.stream = StreamId::kNone});
  Submit('e', {.stream = StreamId::kNone});
  EXPECT_EQ(Running(), "acde");
  End('a');
  EXPECT_EQ(Running(), "bcde");
}

TEST_F(SchedulerTest, OverlapOrdersOpsAcrossStreamsWhenEitherWrites) {
  Submit('a', {.stream = kGroup, .reads = {Range(0, 10)}, .writes = {Range(10, 20)}});
  Submit('b', {.stream = StreamId::kNone, .reads = {Range(0, 10)}, .writes = {Range(20, 30)}});
  Submit('c', {.stream = kCompute, .reads = {Range(19, 20)}});
  Submit('d', {.stream = kOtherGroup, .writes = {Range(9, 10)}});
  Submit('e', {.stream = StreamId::kNone, .writes = {Range(29, 31)}});
  EXPECT_EQ(Running(), "ab");
  End('a');
  EXPECT_EQ(Running(), "bc");
  End('b');
  EXPECT_EQ(Running(), "cde");
}

TEST_F(SchedulerTest, ReportsAnOutcomeOnce) {
  const TaskId id = Submit('a', {});
  EXPECT_FALSE(Must(Wait(id, absl::ZeroDuration())));
  End('a', absl::DataLossError("oops"));
  EXPECT_THAT(Wait(id), Fails(StatusCode::kDataLoss, "oops"));
  EXPECT_THAT(Wait(id), Fails(StatusCode::kNotFound));
  EXPECT_EQ(storage_.use_count(), 1);
}

TEST_F(SchedulerTest, KeepsAnOutcomeThatNoOneHeard) {
  const TaskId id = Submit('a', {});
  std::stop_source hung_up;
  scheduler_->Wait(id, absl::InfiniteDuration(), hung_up.get_token(), [](auto) {});
  hung_up.request_stop();
  End('a');
  EXPECT_TRUE(Must(Wait(id)));
}

TEST_F(SchedulerTest, ATaskStillWaitsForAnOlderOneWhenItsBlockerIsCancelled) {
  Submit('a', {.stream = kGroup, .reads = {Range(0, 1)}});
  const TaskId middle = Submit('b', {.stream = kGroup, .writes = {Range(1, 2)}});
  Submit('c', {.writes = {Range(0, 2)}});
  EXPECT_OK(scheduler_->Cancel(middle));
  EXPECT_EQ(Running(), "a");
  End('a');
  EXPECT_EQ(Running(), "c");
}

TEST_F(SchedulerTest, AQueuedTaskEndsAtOnceAndARunningOneWhenItHasStopped) {
  const TaskId running = Submit('a', {});
  std::vector<StatusCode> outcomes;
  const auto record = [&](const absl::Status& outcome) { outcomes.push_back(outcome.code()); };
  EXPECT_THAT(Wait(Submit('b', {.timeout = absl::Milliseconds(1), .finish = record})),
              Fails(StatusCode::kDeadlineExceeded, "1ms"));
  EXPECT_OK(scheduler_->Cancel(Submit('c', {.finish = record})));
  EXPECT_THAT(outcomes, ElementsAre(StatusCode::kDeadlineExceeded, StatusCode::kCancelled));

  EXPECT_OK(scheduler_->Cancel(running));
  EXPECT_FALSE(Must(Wait(running, absl::ZeroDuration())));
  End('a', absl::UnknownError("stopped"));
  EXPECT_THAT(Wait(running), Fails(StatusCode::kCancelled));
  EXPECT_EQ(Running(), "");
}

TEST_F(SchedulerTest, AnOpOnAbandonedStorageFailsWithoutStarting) {
  Submit('a', {.finish = [&](const absl::Status&) { storage_->abandoned = true; }});
  const TaskId reader = Submit('b', {.reads = {Range(0, 1)}});
  End('a', absl::UnknownError(""));
  EXPECT_THAT(Wait(reader), Fails(StatusCode::kCancelled, "was to fill"));
}

TEST_F(SchedulerTest, HoldsAndDrainsAsManyTasksAsTheLimit) {
  Submit('a', {.writes = {Range(0, 1)}});
  int ended = 0;
  std::mt19937 random(17);
  const auto enqueue = [&] {
    Op op = {.stream = random() % 2 ? kCompute : StreamId::kNone,
             .reads = {Range(0, 1)},
             .start = DoNothing};
    Done count = [&](const absl::Status&) { ++ended; };
    const absl::StatusOr<TaskId> id = scheduler_->Enqueue(op, count);
    scheduler_->StartReady();
    return id;
  };
  for (int i = 1; i < kMaxOpenTasks; ++i) Must(enqueue());
  EXPECT_THAT(enqueue(), Fails(StatusCode::kResourceExhausted, "65536"));
  End('a');
  EXPECT_EQ(ended, kMaxOpenTasks - 1);
}

}  // namespace
}  // namespace ferry::server
